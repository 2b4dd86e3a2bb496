"""URLs through forks, Ctrl-C and failing servers: nothing hangs, and nothing is tried too often."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback

import numpy as np
import obstore
import pytest

import tensorhaul
from tensorhaul._storage.remote import requesting

from support import PRELUDE, assert_same, floats, run_python
from support.servers import Server

ARRAYS = {"a": floats(1000, 1000), "b": floats(3), "c": floats(500, 1000, seed=1)}
DATA = tensorhaul.dumps(ARRAYS)
HUB = "org/model/resolve/main"
linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Plain HTTP, a bucket and the Hub in one. `environment` leads a new process to it."""
    monkeypatch.setattr(requesting, "RETRIES", 1)
    tensorhaul.save(ARRAYS, tmp_path / "shards", max_shard_size="3MB")
    files = {f"shards/{file.name}": file.read_bytes() for file in (tmp_path / "shards").iterdir()}
    files["m.safetensors"] = DATA
    places = ("", "bucket/", f"{HUB}/")
    with Server({at + name: data for at in places for name, data in files.items()}) as server:
        server.file = f"{server.url}/m.safetensors"
        server.environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "HF_"))},
            "AWS_ENDPOINT_URL": server.url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "HF_ENDPOINT": server.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HOME": str(tmp_path / "home"),
        }
        server.extra_headers = {"Last_Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        yield server


FORKS = """
import signal, threading, time
def in_child(call):
    if not (pid := os.fork()):
        signal.alarm(60)
        call()
        sys.exit()  # the long way out, which frees all that was inherited
    assert os.waitpid(pid, 0)[1] == 0
"""


def run_forks(code, server, *arguments):
    return run_python(
        code, server.file, *arguments, prelude=PRELUDE + FORKS, env=server.environment
    )


@linux
def test_urls_and_handles_work_in_children_and_grandchildren(server):
    code = """
        urls = [sys.argv[1], "s3://bucket/m.safetensors", "hf://org/model/shards"]
        expected = tensorhaul.load(urls[0])["c"]
        handles = [tensorhaul.open(url) for url in urls]
        def read():
            for url, handle in zip(urls, handles):
                assert np.array_equal(tensorhaul.load(url)["c"], expected)
                assert np.array_equal(handle["c"], expected)
            try:
                tensorhaul.load(urls[0].replace("m.safe", "absent.safe"))
            except FileNotFoundError:
                print("read", flush=True)
        in_child(lambda: (read(), in_child(read), read()))
        read()
    """
    assert run_forks(code, server).split() == ["read"] * 4


@linux
def test_a_fork_in_mid_request_leaves_the_parents_connection_alone(server):
    def fault(request):
        if request.path.endswith("release"):
            server.released.set()
        elif request.path.endswith("wait"):
            server.holding.wait(60)
        elif len(server.requests) > 1 and not server.holding.is_set():
            return "hold body"

    server.fault, server.files["release"], server.files["wait"] = fault, b"", b""
    code = """
        import urllib.request
        tell = lambda word: urllib.request.urlopen(sys.argv[1].replace("m.safetensors", word))
        handle, got = tensorhaul.open(sys.argv[1]), []
        thread = threading.Thread(target=lambda: got.append(handle.slice("c")[:10].sum()))
        thread.start()
        tell("wait")
        in_child(lambda: print(handle.slice("c")[:10].sum()))
        tell("release")
        thread.join()
        print(*got)
    """
    assert run_forks(code, server).split() == [str(ARRAYS["c"][:10].sum())] * 2
    assert sum(path == "/m.safetensors" for path, _ in server.requests) == 3


@linux
def test_a_child_of_a_parent_that_used_obstore_itself(server):
    code = """
        import obstore
        store = obstore.store.HTTPStore(sys.argv[1], client_options={"allow_http": True})
        obstore.head(store, "")
        in_child(lambda: print(*tensorhaul.load(sys.argv[1])))
    """
    assert run_forks(code, server) == "a b c"


@linux
def test_a_child_that_cannot_load_obstore_again_names_the_cure(server):
    code = """
        import resource
        tensorhaul.open(sys.argv[1])
        def read():
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            try:
                tensorhaul.load(sys.argv[1])
            except tensorhaul.UnsupportedError as error:
                print(error)
        in_child(read)
    """
    assert '"spawn"' in run_forks(code, server)


@linux
def test_a_stream_that_was_begun_before_a_fork(server, tmp_path):
    code = """
        def go_on():
            try:
                list(streams[0])
            except tensorhaul.UnsupportedError as error:
                print('"spawn"' in str(error), flush=True)
        for source in sys.argv[1:]:
            streams = [tensorhaul.stream(source, max_memory="5MB")]
            in_child(lambda: print(*dict(streams[0]), flush=True))
            next(streams[0])
            for use in (go_on, streams[0].close, streams.clear):
                in_child(use)
            print(*dict(streams[0]), flush=True)
    """
    assert run_forks(code, server, tmp_path / "shards").splitlines() == ["a b c", "True", "b c"] * 2


@contextlib.contextmanager
def interruptible(code, server, *arguments):
    handler = "import signal, time; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-uc", PRELUDE + handler + textwrap.dedent(code), *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=server.environment, **pipes) as process:
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def interrupt(process, server):
    assert process.stdout.readline() == "begun\n"
    assert server.holding.wait(60)
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    start = time.monotonic()
    assert process.stdout.readline() == "interrupted\n"
    assert time.monotonic() - start < 2


@linux
@pytest.mark.parametrize(
    ("fault", "spares_headers"), [("hold", False), ("hold", True), ("hold body", True)]
)
def test_ctrl_c_ends_every_call_and_the_process_exits(server, fault, spares_headers):
    def stall(request):
        is_header = request.headers.get("Range", "bytes=0-").startswith("bytes=0-")
        return None if spares_headers and is_header else fault

    server.fault = stall
    shards = [f"{server.url}/{name}" for name in server.files if name.startswith("shards/model-")]
    calls = [
        "load(url)",
        "stream(url).__next__()",
        "open(url)['a']",
        "load_into({'a': np.empty((1000, 1000), 'f4')}, url, strict=False)",
        "verify(url, finite=True)",
        "diff(url, url)",
        f"load({shards})",
        f"load('{server.url}/shards/')",
        "load('s3://bucket/m.safetensors')",
        "load('hf://org/model/shards')",
    ]
    code = """
        url = sys.argv[1]
        for call in sys.stdin:
            try:
                print("begun")
                eval(compile("tensorhaul." + call, "call", "eval"))
            except KeyboardInterrupt:
                print("interrupted")
    """
    with interruptible(code, server, server.file) as process:
        for call in calls:
            server.holding.clear()
            print(call, file=process.stdin)
            interrupt(process, server)
        process.stdin.close()
        assert process.wait(10) == 0


@linux
def test_a_stalled_read_ahead_holds_up_neither_close_nor_exit(server):
    arrays = {"first": floats(3), "second": floats(2000, 1000)}
    server.files["m.safetensors"] = tensorhaul.dumps(arrays)
    server.fault = lambda request: "hold" if len(server.requests) > 2 else None
    stream = tensorhaul.stream(server.file, max_memory="9MB")
    next(stream)
    assert server.holding.wait(60)
    start = time.monotonic()
    stream.close()
    assert time.monotonic() - start < 2

    code = """
        next(stream := tensorhaul.stream(sys.argv[1], max_memory="9MB"))
        try:
            print("begun")
            time.sleep(60)
        except KeyboardInterrupt:
            print("interrupted")
    """
    with (
        Server(server.files) as other,
        interruptible(code, server, f"{other.url}/m.safetensors") as process,
    ):
        other.fault = lambda request: "hold" if len(other.requests) > 2 else None
        interrupt(process, other)
        assert process.wait(10) == 0


def test_an_error_ends_the_other_requests_which_then_write_nothing(server):
    def fault(request):
        if request.headers["Range"].startswith("bytes=0-"):
            return None
        if next(turns) == 0:
            return "hold"
        server.holding.wait(60)
        return 410

    turns, server.fault = iter(range(100)), fault
    target, start = {"a": np.zeros((1000, 1000), "f4")}, time.monotonic()
    before = set(threading.enumerate())
    with pytest.raises(OSError, match="410"):
        tensorhaul.load_into(target, server.file, strict=False)
    assert time.monotonic() - start < requesting.STALL_SECONDS / 2
    left_behind = [t for t in set(threading.enumerate()) - before if t.name == "tensorhaul"]
    server.released.set()
    for thread in left_behind:
        thread.join(60)
    assert left_behind and not target["a"].any()


@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "reset", "hang up", "short"])
def test_a_passing_fault_costs_one_round_of_tries(server, fault, after):
    server.fault = lambda request: fault if len(server.requests) > after else None
    with pytest.raises(OSError, match="try again later"):
        tensorhaul.load(server.file, select="b")
    assert len(server.requests) == after + 2


@pytest.mark.parametrize("fault", ["hold", "hold body"])
def test_a_stall_costs_one_round_of_tries(server, fault, monkeypatch):
    monkeypatch.setattr(requesting, "STALL_SECONDS", 0.7)
    server.fault = lambda request: fault
    with pytest.raises(OSError, match="timed out; try again later"):
        tensorhaul.load(server.file)
    assert len(server.requests) == 2


def test_a_whole_download_is_tried_again(server):
    server.fault = lambda request: 503 if len(server.requests) == 2 else "no ranges"
    with pytest.warns(RuntimeWarning, match="ignores ranges"):
        assert_same(tensorhaul.load(server.file), ARRAYS)


def refusal(url, phrase):
    with pytest.raises(OSError, match=phrase) as caught:
        tensorhaul.load(url.replace("//", "//user:hunter2@", 1) + "?token=hunter2")
    assert url in str(caught.value) and "later" not in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))


@pytest.mark.parametrize("fault", [400, 405, 409, 410, 412, 451, 501, 505, "not http"])
def test_a_permanent_fault_is_not_tried_again(server, fault):
    server.fault = lambda request: fault
    refusal(server.file, f"(?i){fault}")
    assert len(server.requests) == 1


def test_a_redirect_loop(server):
    server.fault = lambda request: server.file
    refusal(server.file, "redirects in a loop")
    assert len(server.requests) <= 11


@pytest.mark.parametrize("address", ["127.0.0.1:99999", "127.0.0.1:port", "[::1", ""])
def test_a_malformed_url(address):
    refusal(f"http://{address}/m.safetensors", "malformed")


@pytest.mark.parametrize("password", ["hun/ter2", "hun?ter2", "hun#ter2"])
def test_a_password_that_breaks_the_url_stays_secret(password):
    with pytest.raises(OSError, match=r"percent-encode.*'http://127.0.0.1/m.safetensors'"):
        tensorhaul.load(f"http://user:{password}@127.0.0.1/m.safetensors")


@pytest.mark.parametrize(
    ("text", "phrase", "tries"),
    [
        ('HttpError { "dns error", "failed to lookup address information" }', "name is unknown", 1),
        ('HttpError { "dns error", "Temporary failure in name resolution" }', "looked up", 2),
        ("Error performing PUT http://127.0.0.1/latest/api/token HttpError", "No credentials", 2),
    ],
)
def test_faults_that_loopback_cannot_show(server, monkeypatch, text, phrase, tries):
    def fail(*arguments, **_):
        calls.append(arguments)
        raise obstore.exceptions.GenericError(text)

    calls = []
    monkeypatch.setattr(obstore, "get", fail)
    refusal(server.file, phrase)
    assert len(calls) == tries


REPORT = """
    from tensorhaul._storage.remote import requesting
    requesting.RETRIES = 1
    for url in sys.argv[1:]:
        try:
            print(*tensorhaul.load(url))
        except OSError as error:
            print(error)
"""


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_an_untrusted_certificate_and_its_cure(server, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key -out own -subj /CN=own"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(f"{command} {extensions}".split(), cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "both").write_text((tmp_path / "key").read_text() + (tmp_path / "own").read_text())
    with Server(server.files, certificate=tmp_path / "both") as secure:
        urls = f"{secure.url}/m.safetensors", "hf://org/model/m.safetensors"
        environment = server.environment | {"HF_ENDPOINT": secure.url}
        said = run_python(REPORT, *urls, env=environment)
        assert said.count("SSL_CERT_FILE") == secure.connections == 2 and "later" not in said
        if sys.platform == "linux":
            environment["SSL_CERT_FILE"] = str(tmp_path / "own")
            assert run_python(REPORT, *urls, env=environment) == "a b c\na b c"


def test_the_hub_and_a_bucket_have_the_same_policy(server):
    def fault(request):
        stem = request.path.rpartition("/")[2].partition(".")[0]
        return (
            int(stem) if stem.isdigit() else server.url + request.path if stem == "loop" else stem
        )

    server.fault, server.files[f"{HUB}/reset.pt"] = fault, DATA
    tries = {"400": 1, "405": 1, "410": 1, "501": 1, "408": 2, "429": 2, "503": 2}
    cases = [(at, *case) for at in ("hf://org/model", "s3://bucket") for case in tries.items()]
    urls = [f"{at}/{status}.pt" for at, status, _ in cases]
    others = ["hf://org/model/reset.pt", "hf://org/model/loop.pt"]
    *said, reset, loop = run_python(REPORT, *urls, *others, env=server.environment).splitlines()
    paths = [path for path, _ in server.requests]
    for url, line, (at, status, count) in zip(urls, said, cases, strict=True):
        assert url in line and f"answered {status}" in line and ("later" in line) == (count > 1)
        assert paths.count(f"/{HUB if 'hf' in at else 'bucket'}/{status}.pt") == count
    assert "later" in reset and paths.count(f"/{HUB}/reset.pt") == 2
    assert "later" not in loop and "in a loop" in loop


def test_the_hubs_listing_and_its_pauses(server):
    def fault(request):
        if "/tree/" in request.path:
            times.append(time.monotonic())
            return 429 if len(times) != 2 else None

    times, server.fault = [], fault
    server.extra_headers["Retry_After"] = 1
    listing = [{"type": "file", "path": "m.safetensors"}, {"type": "directory", "path": "x.pt"}]
    server.files["api/models/org/model/tree/main"] = json.dumps(listing).encode()
    said = run_python(REPORT, "hf://org/model", "hf://org/model", env=server.environment)
    assert said.startswith("a b c\n") and "429 Too Many Requests; try again later" in said
    assert len(times) == 4 and times[1] - times[0] >= 1
