"""The manual's examples run, and its links lead somewhere."""

import re
import runpy

import pytest
import torch

from support.manual import ROOT, run_examples

PAGES = sorted((ROOT / "docs").glob("*.md"))
# test_trainers.py runs the commands of its page.
WITH_COMMANDS = {"command-line.md", "recipes.md", "training.md"}


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_page(page, tmp_path, request):
    if page.name == "remote.md":
        request.getfixturevalue("bucket").client.create_bucket(Bucket="models")
    for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
        assert (page.parent / link).exists(), link
    if page.name == "command-line.md":
        torch.save(torch.nn.Linear(4, 4).state_dict(), tmp_path / "pytorch_model.bin")
    if page.name != "quantized.md":  # test_quantized_models.py gives it its files
        run_examples(page, tmp_path, "python|sh" if page.name in WITH_COMMANDS else "python")


def test_the_api_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "tools/api_reference.py"))["page"]()
    assert made == (ROOT / "docs/api.md").read_text(), "run `make docs`"
