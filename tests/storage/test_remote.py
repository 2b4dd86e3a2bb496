"""URLs, against servers on loopback."""

import io
import itertools
import os
import re
import traceback

import huggingface_hub
import numpy as np
import pytest
import torch

import tensorhaul
from tensorhaul import FormatError
from tensorhaul._storage.remote import remote_store, requesting

from support import assert_same, floats, run_python
from support.servers import Server

ARRAYS = {"a": floats(1000, 1000), "b": floats(3), "c": floats(500, 1000, seed=1)}
DATA = tensorhaul.dumps(ARRAYS)


@pytest.fixture
def shards(tmp_path):
    tensorhaul.save(ARRAYS, tmp_path / "made", max_shard_size="3MB")
    return {file.name: file.read_bytes() for file in (tmp_path / "made").iterdir()}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(requesting, "RETRIES", 2)
    monkeypatch.setattr(requesting, "STALL_SECONDS", 1)
    with Server({"m.safetensors": DATA}) as server:
        server.file = f"{server.url}/m.safetensors"
        yield server


def test_only_what_is_needed_is_fetched(server, io):
    with tensorhaul.open(server.file, io=io) as checkpoint:
        assert (len(server.requests), server.sent) == (1, 64 << 10)
        assert np.array_equal(checkpoint.slice("a")[500:510], ARRAYS["a"][500:510])
    assert server.sent == (64 << 10) + 40_000
    server.sent, rank = 0, tensorhaul.Rank(1, 2)
    part = tensorhaul.load(server.file, select="c", split=0, group=rank, io=io, dtype="f16")
    assert_same(part, {"c": ARRAYS["c"][250:].astype("f2")})
    assert server.sent == (64 << 10) + 1_000_000


def test_folders_indexes_lists_and_other_formats(server, shards):
    server.files |= {f"a b/{name}": data for name, data in shards.items()}
    folder = f"{server.url}/a%20b"
    server.fault = lambda request: 403 if request.path == "/a%20b" else None  # as nginx ends up
    listed = [f"{folder}/{name}" for name in sorted(shards)[:-1]]
    for source in (folder, f"{folder}/", f"{folder}/model.safetensors.index.json?sig=1", listed):
        assert_same(tensorhaul.load(source), ARRAYS)
    torch.save(
        {name: torch.from_numpy(array) for name, array in ARRAYS.items()}, file := io.BytesIO()
    )
    server.files |= {"m.pt": file.getvalue(), "empty.safetensors": b""}
    assert_same(tensorhaul.load(f"{server.url}/m.pt"), ARRAYS)
    with pytest.raises(FormatError, match="empty"):
        tensorhaul.load(f"{server.url}/empty.safetensors")
    with pytest.raises(ValueError, match="ftp"):
        tensorhaul.load("ftp://127.0.0.1/m.safetensors")
    with pytest.raises(tensorhaul.UnsupportedError, match="URLs that are written"):
        tensorhaul.save(ARRAYS, server.file)


def test_a_server_that_ignores_ranges(server):
    server.fault = lambda request: "no ranges"
    with pytest.warns(RuntimeWarning, match="ignores ranges"):
        assert_same(tensorhaul.load(server.file), ARRAYS)


@pytest.mark.parametrize("fault", [429, 503, "short", "hang up", "stall"])
def test_passing_faults_are_retried(server, fault):
    count = itertools.count()
    server.fault = lambda request: fault if next(count) in (0, 3) else None
    assert_same(tensorhaul.load(server.file), ARRAYS)


@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize(
    ("fault", "error", "phrase"),
    [
        (401, PermissionError, "401"),
        (403, PermissionError, "403"),
        (404, FileNotFoundError, "404"),
        (429, OSError, "429"),
        ("short", OSError, "wrong length"),
        ("gzip", FormatError, "compressed"),
    ],
)
def test_lasting_faults_are_clear_and_keep_secrets(server, fault, error, phrase, after):
    server.fault = lambda request: fault if len(server.requests) > after else None
    url = server.file.replace("//", "//user:hunter2@") + "?token=hunter2"
    with pytest.raises(error, match=phrase) as caught:
        tensorhaul.load(url)
    assert server.file in str(caught.value) and len(server.requests) < 20
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("change", ["content", "size", "no ranges", "other range"])
def test_a_change_midway_is_never_wrong_bytes(server, change):
    with tensorhaul.open(server.file) as checkpoint:
        server.fault = lambda request: change
        if change in ("content", "size"):
            server.files["m.safetensors"] = DATA[:-1] + b"x" * (1 + (change == "size"))
        with pytest.raises(FormatError, match="changed on the server"):
            checkpoint["a"]


def test_s3(bucket, shards):
    for name, data in shards.items():
        bucket.put(f"run 1/{name}", data)
    for source in ("run 1", "run 1/", "run 1/model.safetensors"):
        assert_same(tensorhaul.load(bucket.root + source), ARRAYS)
    with pytest.raises(FileNotFoundError, match=f"{bucket.root}other"):
        tensorhaul.load(f"{bucket.root}other")


COMMIT = "c" * 40


@pytest.fixture
def hub(shards, tmp_path):
    """A Hub that wants a token, and sends shards to signed links elsewhere."""
    with Server() as hub, Server(shards) as hub.store:
        hub.signature, hub.extra_headers = 1, {"X_Repo_Commit": COMMIT}
        for revision in ("main", COMMIT):
            hub.files |= {
                f"org/model/resolve/{revision}/{name}": data for name, data in shards.items()
            }

        elsewhere = hub.store.url.replace("127.0.0.1", "localhost")

        def route(request):
            name = request.path.rpartition("/")[2]
            if request.headers.get("Authorization") != "Bearer hf_dummy":
                return 401
            return f"{elsewhere}/{name}?sig={hub.signature}" if "-of-" in name else None

        hub.fault = route
        hub.store.fault = lambda request: (
            None if request.path.endswith(f"={hub.signature}") else 403
        )
        own = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_dummy", "HF_HOME": str(tmp_path / "home")}
        hub.environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | own
        yield hub


def test_the_hub_with_a_token_a_pinned_commit_and_expiring_links(hub, tmp_path):
    served = hub.store.fault

    def expire(request):
        if request.command == "GET" and "bytes=0-" not in request.headers["Range"]:
            hub.signature = 2
        return served(request)

    hub.store.fault = expire
    code = "tensorhaul.save(tensorhaul.load('hf://org/model'), sys.argv[1])"
    run_python(code, tmp_path / "got", env=hub.environment)
    assert (tmp_path / "got").read_bytes() == DATA and hub.signature == 2
    assert not any("authorization" in headers for _, headers in hub.store.requests)
    assert all(COMMIT in path for path, _ in hub.requests if "-of-" in path)


def test_a_token_does_not_follow_a_redirect(server):
    with Server() as first:
        first.fault = lambda request: server.file
        store = remote_store.open_remote(
            "m", lambda: requesting.location(f"{first.url}/m", "Bearer secret")
        )
        assert store.read(0, 99) == DATA[:99]
    assert [headers.get("authorization") for s in (first, server) for _, headers in s.requests] == [
        "Bearer secret",
        None,
    ]


def test_the_hubs_cache_offline_mode_and_refusals(hub, shards, tmp_path):
    code = """
        try:
            print(*tensorhaul.load(sys.argv[1]))
        except OSError as error:
            print(type(error).__name__, error)
    """
    offline = hub.environment | {"HF_HUB_OFFLINE": "1"}
    said = run_python(code, "hf://org/model", env=hub.environment | {"HF_TOKEN": "hf_wrong"})
    assert "PermissionError" in said and "hf_wrong" not in said
    assert "404" in run_python(code, "hf://org/model@v2/x.safetensors", env=hub.environment)
    assert "HF_HUB_OFFLINE" in run_python(code, "hf://org/model", env=offline)

    root = tmp_path / "home" / "hub" / "models--org--model"
    for name, data in {
        "refs/main": COMMIT.encode(),
        **{f"snapshots/{COMMIT}/{k}": v for k, v in shards.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    for environment in (offline, hub.environment):
        assert run_python(code, "hf://org/model", env=environment) == "a b c"
    assert not hub.store.requests


@pytest.mark.hub
def test_the_real_hub(tmp_path):
    code = """
        from tensorhaul._storage.remote import remote_store
        fetch, sizes = remote_store.RemoteStore._fetch, []
        counted = lambda self, at, out: (sizes.append(len(out)), fetch(self, at, out))[1]
        remote_store.RemoteStore._fetch = counted
        with tensorhaul.open("hf://openai-community/gpt2") as checkpoint:
            print(len(checkpoint), checkpoint.slice("wte.weight")[:10].shape, 0 < sum(sizes) < 1e6)
    """
    assert run_python(code, env=os.environ | {"HF_HOME": str(tmp_path)}) == "160 (10, 768) True"


def test_a_url_is_sent_as_it_was_written(server):
    server.files["o/a/b+(1).safetensors"] = DATA
    path = "/o/a%2Fb%2B(1).safetensors?alt=media"
    assert_same(tensorhaul.load(server.url.replace("//", "//me:p%40ss@") + path), ARRAYS)
    assert {(p, headers["authorization"]) for p, headers in server.requests} == {
        (path, "Basic bWU6cEBzcw==")
    }


def test_a_server_that_refuses_what_it_lacks(server, shards):
    server.files = {f"m/{name}": data for name, data in shards.items()}
    server.fault = lambda request: None if request.path[1:] in server.files else 403
    for source in ("m", "m/", "m/model.safetensors"):
        assert_same(tensorhaul.load(f"{server.url}/{source}"), ARRAYS)
    for source in ("other", "other/", "other/model.safetensors"):
        with pytest.raises(PermissionError, match="403"):
            tensorhaul.load(f"{server.url}/{source}")


@pytest.mark.parametrize("fault", [None, 503, "reset", "short", "hang up"])
def test_a_header_beyond_ascii(server, fault):
    server.extra_headers = {"Content_Disposition": 'inline; filename="mod\xc3\xa8le"'}
    server.fault = lambda request: fault if len(server.requests) in (2, 4) else None
    with Server() as first:
        first.fault = lambda request: server.file
        assert_same(tensorhaul.load(first.url.replace("//", "//me:secret@") + "/m"), ARRAYS)
    assert not any("authorization" in headers for _, headers in server.requests)


def test_a_file_is_resolved_once_and_a_rate_limit_is_waited_out(hub):
    route, hub.extra_headers["Retry_After"] = hub.fault, 2

    counter = itertools.count()

    def with_xet(request):
        if "-of-" in request.path and next(counter) == 0:
            return 429
        return route(request) if request.headers["Accept"] == "*/*" else None

    hub.fault = with_xet
    code = """
        import time, warnings
        with warnings.catch_warnings(record=True) as caught:
            start = time.monotonic()
            with tensorhaul.open("hf://org/model") as checkpoint:
                rows = [checkpoint.slice("a")[n] for n in range(500, 520)]
        print(time.monotonic() - start > 2, *(warning.message for warning in caught))
    """
    assert re.fullmatch("True hf://org/model/.*wait 2 s", run_python(code, env=hub.environment))
    assert sum("-of-" in path for path, _ in hub.requests) == 3  # two shards, and the refusal
    assert sum("/resolve/main/" in path for path, _ in hub.requests) == 1


def test_the_hubs_own_forms(hub):
    hub.extra_headers = {}
    places = {
        "models/org/model": "org/model/resolve/main",
        "datasets/org/data@refs/pr/3/x": "datasets/org/data/resolve/refs/pr/3/x",
        "spaces/org/app@refs%2Fpr%2F4/x/": "spaces/org/app/resolve/refs/pr/4/x",
        "org/m@v1/x/model.safetensors": "org/m/resolve/v1/x",
    }
    for number, place in enumerate(places.values()):
        hub.files[f"{place}/model.safetensors"] = tensorhaul.dumps({str(number): floats(1)})
    code = "print(*(name for url in sys.argv[1:] for name in tensorhaul.load('hf://' + url)))"
    if hasattr(huggingface_hub, "parse_hf_uri"):
        assert run_python(code, *places, env=hub.environment) == "0 1 2 3"
    else:
        assert run_python(code, [*places][-1], env=hub.environment) == "3"


def test_large_ranges_of_plain_http_skip_obstore_unless_they_are_redirected(server):
    assert_same(tensorhaul.load(server.file), ARRAYS)
    agents = [headers["user-agent"] for _, headers in server.requests]
    assert "urllib" not in agents[0] and any("urllib" in agent for agent in agents)
    server.requests.clear()
    server.fault = lambda request: server.file if request.path == "/moved.safetensors" else None
    url = server.url.replace("//", "//user:word@") + "/moved.safetensors"
    assert_same(tensorhaul.load(url), ARRAYS)
    assert all("authorization" in headers for _, headers in server.requests)


@pytest.mark.parametrize("name", ["my m", "modèle"])
def test_urls_that_obstore_normalises(server, name):
    server.files[f"{name}.safetensors"] = DATA
    assert_same(tensorhaul.load(f"{server.url}/{name}.safetensors"), ARRAYS)


def test_a_server_that_refuses_urllib(server):
    server.fault = lambda request: 403 if "urllib" in request.headers["User-Agent"] else None
    assert_same(tensorhaul.load(server.file), ARRAYS)
