# `make docs` copies the pages to build/manual, so that their links work as they do in the repository.
site_name: tensorhaul
docs_dir: build/manual
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: mkdocs
markdown_extensions:
  - toc:
      permalink: true
nav:
  - Home: README.md
  - Load and save:
      - docs/loading.md
      - docs/saving.md
      - docs/remote.md
      - docs/gpus-and-ranks.md
      - docs/switching.md
      - docs/serving.md
  - Train:
      - docs/runs.md
      - docs/training.md
      - docs/trainers.md
  - Convert:
      - docs/converting.md
      - docs/merging.md
      - docs/quantized.md
      - docs/quantizing.md
      - docs/recipes.md
  - Frameworks:
      - docs/paddle.md
      - docs/flax.md
      - docs/frameworks.md
      - docs/formats.md
  - Reference:
      - docs/api.md
      - docs/command-line.md
      - docs/file-format.md
      - docs/reliability.md
      - docs/performance.md
  - Contribute:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/testing.md
