# Each target sets up the environment that it needs.
PYTHON ?= python3
BUILD_INPUTS = pyproject.toml setup.py $(wildcard src/tensorhaul/_kernels/*.[ch])
BIN = .venv-test/bin
test_files = $(foreach name,$(2),tests/$(1)/test_$(name).py)
CORE_TESTS = $(call test_files,contracts,frameworks formats stores destinations chunks) \
	$(call test_files,formats,header fuzz paddle_formats) $(call test_files,api,load stream) \
	$(call test_files,write,save writer) tests/read/test_plan.py \
	tests/integrations/test_dropin.py tests/frameworks/test_paddle.py
EXTRA_TESTS = tests/kernels/test_cast.py tests/cli/test_cli.py tests/storage/test_remote.py \
	$(call test_files,frameworks,other_frameworks jax)

# The tests start hundreds of processes, and without bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# Two workers fill two cores, so the frameworks' own threads would only spin.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

GPU_ARCH ?= x86_64
FUZZ_SECONDS ?= 600
FUZZ = PYTHONPATH=tests:$$PYTHONPATH .venv-fuzz/bin/python tests/formats/fuzzing.py $(@:fuzz-%=%) build/fuzz -max_total_time=$(FUZZ_SECONDS) -timeout=20

.PHONY: demo lint check test test-oldest test-oldest-extras test-slow test-packaging test-hub \
	fuzz fuzz-kernels bench bench-ranks bench-scaling gpu-wheels gpu-check
.PRECIOUS: .venv-%/ready

.venv-%/ready: requirements/%.txt $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $< --editable .
	touch $@

.venv-test/oracles .venv-test/trainers: .venv-test/%: requirements/%.txt .venv-test/ready
	rm -rf $@
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet --no-deps --no-build-isolation --requirement $< --target $@

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(if $(FILE),"$(FILE)")

# The manual as a site, in build/site. A broken link fails the build.
.PHONY: docs
docs: .venv-docs/ready
	.venv-docs/bin/python tools/api_reference.py
	rm -rf build/manual && mkdir -p build/manual
	cp -r README.md CONTRIBUTING.md LICENSE docs examples build/manual
	.venv-docs/bin/mkdocs build

lint: .venv-test/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The light, in-process tests of every area: see tests/support/quick.py.
check: lint .venv-test/oracles
	TENSORHAUL_TEST_FRAMEWORKS=numpy,torch,paddle,jax,mlx,raw \
		TENSORHAUL_TEST_EXAMPLES=10 TENSORHAUL_TEST_MUTATIONS=200 $(PYTEST) --dist worksteal --quick

test: lint .venv-test/oracles .venv-test/trainers
	$(PYTEST) --dist loadgroup

test-oldest: .venv-oldest/ready
	TENSORHAUL_TEST_FRAMEWORKS=numpy,raw,paddle .venv-oldest/bin/pytest -q -n 2 $(CORE_TESTS)

test-oldest-extras: .venv-oldest-extras/ready
	.venv-oldest-extras/bin/pytest -q -n 2 $(CORE_TESTS) $(EXTRA_TESTS)

test-packaging: .venv-packaging/ready
	.venv-packaging/bin/pytest -v --noconftest tests/system/packaging_matrix.py

test-slow: .venv-test/ready
	$(PYTEST) -m slow

.PHONY: sweep-merges
sweep-merges: .venv-test/ready
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python tests/convert/sweep_architectures.py $(ARGS)

test-hub: .venv-test/ready
	$(BIN)/pytest -q -m hub

# It needs SeaweedFS's `weed`, which conda-forge has.
.PHONY: test-seaweedfs
test-seaweedfs: .venv-test/ready
	TENSORHAUL_TEST_S3=seaweedfs $(BIN)/pytest -q tests/storage/test_buckets.py

# It needs Debian's gcc-aarch64-linux-gnu and qemu-user. The flags are those of setup.py.
.PHONY: test-arm
test-arm: .venv-test/ready
	mkdir -p build
	aarch64-linux-gnu-gcc -O3 -ffp-contract=off -static -Isrc/tensorhaul/_kernels -o build/kernels-arm \
		tests/system/kernel_driver.c $(filter-out %/_native.c,$(wildcard src/tensorhaul/_kernels/*.c)) -lm
	TENSORHAUL_TEST_DRIVER="qemu-aarch64 $(CURDIR)/build/kernels-arm" \
		$(BIN)/pytest -q -m emulated tests/kernels/test_cast.py tests/contracts/test_kernels.py

ECOSYSTEM = VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 \
	.venv-$(1)/bin/pytest -q --noconftest -W ignore $(2:%=tests/integrations/ecosystem/test_%.py)

# vLLM's own requirements would bring CUDA, and another torch.
.venv-integrations/vllm: requirements/integrations-vllm.txt .venv-integrations/ready
	$(@D)/bin/pip install --quiet --no-deps --requirement $<
	touch $@

.PHONY: test-integrations
test-integrations: .venv-integrations/vllm .venv-integrations-paddle/ready
	$(call ECOSYSTEM,integrations,vllm torch_libraries)
	$(call ECOSYSTEM,integrations-paddle,paddleformers paddle_adapters paddle_trainer)

fuzz: $(addprefix fuzz-,header index stream program pdparams torch torch_ranks paddle_ranks state gguf \
	schemes kernels zero2 zero3 rank_files orbax)

fuzz-%: .venv-fuzz/ready
	$(FUZZ)

# On a copy of the package, whose kernels are built with the sanitizers. It needs clang.
fuzz-kernels: .venv-fuzz/ready
	rm -rf build/sanitized && mkdir -p build/sanitized && cp -r src/tensorhaul build/sanitized
	clang -O3 -ffp-contract=off -g -shared -fPIC -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all \
		-fno-sanitize-link-runtime -I"$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		src/tensorhaul/_kernels/*.c -o build/sanitized/tensorhaul/_kernels/_native.abi3.so
	PYTHONPATH=build/sanitized ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(.venv-fuzz/bin/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so" \
		$(FUZZ) -detect_leaks=0

# With a network: what `gpu-check` needs beyond torch, JAX and NumPy, on Python 3.12.
gpu-wheels:
	rm -rf build/gpu-wheels
	$(PYTHON) -m pip download --quiet --dest build/gpu-wheels --requirement requirements/gpu.txt \
		--only-binary :all: --python-version 3.12 \
		$(patsubst %,--platform manylinux%_$(GPU_ARCH),2014 _2_24 _2_27 _2_28)

# Without a network, and in the machine's own environment.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py

bench: .venv-test/trainers
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-ranks: .venv-test/ready
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/training.py

bench-scaling: .venv-test/ready
	$(BIN)/python benchmarks/scaling.py
