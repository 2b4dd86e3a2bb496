import gc
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from tensorhaul._common.runtime import host_memory
from tensorhaul._kernels import cast
from tensorhaul._storage.local import atomic_file, local_store

import support

pytest_plugins = ["support.quick"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("TENSORHAUL_TEST_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    if "not hub" in config.option.markexpr:  # importing bitsandbytes would call on the Hub
        os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the frameworks' millions of objects from the collector, which tests call often."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Long tests go first, so that the workers end together."""
    items.sort(key=lambda item: item.get_closest_marker("heavy") is None)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(scope="session")
def s3_endpoint():
    from support import buckets

    with buckets.s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_endpoint):
    """The environment leads to it, with dummy keys."""
    from support import buckets

    with (
        mock.patch.dict(os.environ, buckets.isolated_environment(), clear=True),
        buckets.Bucket(s3_endpoint) as bucket,
    ):
        os.environ |= {f"AWS_{key.upper()}": value for key, value in buckets.KEYS.items()}
        os.environ["AWS_ENDPOINT_URL"] = bucket.url
        yield bucket


@pytest.fixture(params=support.FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture(params=["auto", "map", "read", "direct"])
def io(request):
    return request.param


@pytest.fixture(params=["native", "portable"])
def system(request, monkeypatch):
    """Also run on the fallbacks for systems without Linux's calls, or without a compiler."""
    if request.param == "portable":
        monkeypatch.setattr(host_memory, "libc", None)
        monkeypatch.setattr(local_store, "_POSITIONAL", False)
        monkeypatch.setattr(atomic_file, "_O_TMPFILE", 0)
        monkeypatch.setattr(cast, "kernels", None)
    return request.param
