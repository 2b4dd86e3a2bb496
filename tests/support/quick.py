"""A pytest plugin: `--quick` leaves out what would make `make check` slow.

That is each test marked `heavy`, and each test or file that starts another Python (the S3 server
is one) or imports a library in HEAVY_LIBRARIES. The last two are skipped as they try, so they need
no marker.
"""

import importlib.machinery
import sys

import pytest

# Each takes seconds to import.
HEAVY_LIBRARIES = {
    "accelerate",
    "bitsandbytes",
    "compressed_tensors",
    "diffusers",
    "peft",
    "pytorch_lightning",
    "tensorflow",
    "transformers",
}


class SkippingImporter:
    """Skips whatever imports a heavy library. Asking whether one is installed is allowed."""

    def find_spec(self, name, path=None, target=None):
        if name in HEAVY_LIBRARIES:
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def create_module(self, spec):
        pytest.skip(f"--quick: it imports {spec.name}", allow_module_level=True)

    exec_module = create_module


def skip_at_a_new_python(event, arguments):
    if event == "subprocess.Popen" and str(arguments[0]) == sys.executable:
        pytest.skip("--quick: it starts a process")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the light, in-process tests")


def pytest_configure(config):
    if config.option.quick:
        config.option.markexpr = f"({config.option.markexpr}) and not heavy"


def pytest_collection(session):
    # Not earlier: xdist's first process, which collects nothing, has to start its workers.
    if session.config.option.quick and not session.config.pluginmanager.has_plugin("dsession"):
        sys.meta_path.insert(0, SkippingImporter())
        sys.addaudithook(skip_at_a_new_python)
