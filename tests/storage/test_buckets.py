"""Saves to S3: on moto, and with `make test-seaweedfs` on an independent server."""

import itertools
import json
import threading

import pytest

import tensorhaul
from tensorhaul._storage.remote import clients, requesting, upload

from support import assert_same, floats, run_python
from support.shell import run

OLD, NEW = ({name: floats(50, seed=seed + ord(name)) for name in "abc"} for seed in (0, 9))
LARGE = {name: floats(2_300_000, seed=ord(name)) for name in "ab"}  # each is over one part
SHARDED, INDEX = {"max_shard_size": 200}, "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def few_retries(monkeypatch):
    monkeypatch.setattr(requesting, "RETRIES", 1)
    monkeypatch.setitem(clients._UPLOAD_RETRIES, "max_retries", 1)


def assert_tidy(bucket, *others):
    keys = set(bucket.objects()).difference(others)
    named = {"model.safetensors"}
    if INDEX in keys:
        named = {INDEX, *json.loads(bucket.get(INDEX))["weight_map"].values()}
    assert keys == named and not bucket.unfinished()


def from_request(number, fault, is_counted=lambda request: True):
    counter = itertools.count()
    return lambda request: fault if is_counted(request) and next(counter) >= number else None


def is_part(request):
    return "partNumber" in request.path


@pytest.mark.parametrize("tensors", [NEW, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("options", [{}, {"checksums": True}, {"overwrite": False}])
def test_one_file_has_the_bytes_of_a_local_one(bucket, path, tensors, options):
    tensorhaul.save(tensors, path, **options)
    for number, given in enumerate([tensors, iter(tensors.items())]):
        tensorhaul.save(given, f"{bucket.root}é +#?%20/{number}.safetensors", **options)
        assert bucket.get(f"é +#?%20/{number}.safetensors") == path.read_bytes()
    assert len(bucket.objects()) == 2 and not bucket.unfinished()


def test_every_way_to_save_replaces_every_other(bucket, tmp_path, monkeypatch):
    def with_a_writer(tensors, **options):
        with tensorhaul.Writer(bucket.root, **options) as writer:
            for item in tensors.items():
                writer.add(*item)

    tensorhaul.save(OLD, tmp_path, **SHARDED)
    for file in tmp_path.iterdir():
        bucket.put(file.name, file.read_bytes())
    bucket.put("notes.txt", b"kept")
    for tensors, save, options in [
        (NEW, with_a_writer, SHARDED),
        (OLD, with_a_writer, {}),
        (LARGE, lambda t, **o: tensorhaul.save(t, bucket.root[:-1], **o), SHARDED),
        (NEW, lambda t, **o: tensorhaul.save(t, bucket.root, background=True, **o), SHARDED),
        (OLD, lambda t: tensorhaul.save_state(t, bucket.root + "model.safetensors"), {}),
    ]:
        save(tensors, **options)
        assert_same(tensorhaul.load_state(bucket.root, framework="numpy"), tensors)
        assert_tidy(bucket, "notes.txt")


def test_known_shapes_need_no_local_copy_and_little_memory(bucket):
    code = """
        import tempfile
        tempfile.tempdir = "/nowhere"
        tensors = {str(n): np.broadcast_to(np.float32(n), (9_000_000,)) for n in range(8)}
        from tensorhaul._storage.remote import bucket_destination
        bucket_destination._ROOM = 16 << 20
        tensorhaul.save({"a": np.ones(1)}, sys.argv[1])
        print(growth(lambda: tensorhaul.save(tensors, sys.argv[1])))
    """
    assert int(run_python(code, bucket.root)) < 150
    assert tensorhaul.open(bucket.root).slice("7")[-1] == 7


@pytest.mark.parametrize("nbytes", [1, 80 << 30, 10_000 * upload.PART + 1, 5 << 40])
def test_parts_are_within_the_stores_limits(nbytes):
    size = upload.part_size(nbytes)
    assert 5 << 20 <= size <= 5 << 30 and size * 10_000 >= nbytes


@pytest.mark.parametrize("before", [None, {}, SHARDED], ids=["nothing", "one", "shards"])
@pytest.mark.parametrize("after", [{}, SHARDED], ids=["one", "shards"])
def test_a_kill_at_any_request(bucket, before, after):
    """To the store, a process that is refused everything from some request on has died there."""
    for number in itertools.count():
        for key in bucket.objects():
            bucket.client.delete_object(Bucket=bucket.name, Key=key)
        if before is not None:
            tensorhaul.save(OLD, bucket.root, **before)
        bucket.fault = from_request(number, 403, lambda r: r.command not in ("GET", "HEAD"))
        try:
            return tensorhaul.save(NEW, bucket.root, **after)
        except (PermissionError, RuntimeWarning):
            bucket.fault = lambda request: None
        if before is None and not {INDEX, "model.safetensors"} & set(bucket.objects()):
            with pytest.raises(FileNotFoundError):
                tensorhaul.load(bucket.root)
        else:
            assert tensorhaul.diff(bucket.root, OLD) or tensorhaul.diff(bucket.root, NEW)
        tensorhaul.save(NEW, bucket.root, **after)
        assert_tidy(bucket)


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["one", "shards"])
def test_a_failed_upload_is_aborted_and_a_killed_one_removed(bucket, options):
    tensorhaul.save(OLD, bucket.root, **SHARDED)
    for status in (503, 403):
        bucket.fault = from_request(2, status, is_part)
        with pytest.raises(OSError, match=f"{status}.*{bucket.root}model"):
            tensorhaul.save(LARGE, bucket.root, **options)
        assert_tidy(bucket)
    bucket.fault = from_request(2, 403, lambda request: request.command != "GET")
    with pytest.raises(PermissionError):
        tensorhaul.save(LARGE, bucket.root, **options)
    bucket.fault = lambda request: None
    assert bucket.unfinished() and tensorhaul.diff(bucket.root, OLD)
    tensorhaul.save(NEW, bucket.root)
    assert_tidy(bucket)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("options", [{}, SHARDED], ids=["one", "shards"])
def test_an_error_of_the_callers_leaves_nothing(bucket, error, options):
    def progress(done, total):
        if done:
            raise error

    with pytest.raises(error):
        tensorhaul.save(LARGE, bucket.root, progress=progress, **options)
    assert bucket.objects() == bucket.unfinished() == []


@pytest.mark.parametrize("fault", [503, "lose reply"])
@pytest.mark.parametrize("overwrite", [True, False])
def test_passing_faults_are_ridden_out(bucket, fault, overwrite):
    seen = set()

    def once(request):
        if request.command == "PUT" and request.path not in seen:
            seen.add(request.path)
            return fault

    bucket.fault = once
    tensorhaul.save(LARGE, bucket.root, overwrite=overwrite, **SHARDED)
    assert tensorhaul.diff(bucket.root, LARGE)
    assert_tidy(bucket)


@pytest.mark.parametrize(
    ("tensors", "options", "error"),
    [
        (NEW, {"overwrite": False}, "exists"),
        (LARGE, {"overwrite": False}, "exists"),
        (NEW, {"overwrite": False, **SHARDED}, "exists"),
        (NEW, SHARDED, "Another save replaced"),
    ],
)
def test_a_rival_that_publishes_at_the_last_moment_wins(bucket, tensors, options, error):
    first = threading.Lock()

    def overtake(request):
        is_entry = request.path.partition("?")[0].endswith((INDEX, "/model.safetensors"))
        if is_entry and request.command in ("PUT", "POST") and first.acquire(blocking=False):
            tensorhaul.save(OLD, bucket.root, **options | {"overwrite": True})

    bucket.fault = overtake
    with pytest.raises(OSError, match=error):
        tensorhaul.save(tensors, bucket.root, **options)
    assert tensorhaul.diff(bucket.root, OLD)
    assert_tidy(bucket)
    with pytest.raises(FileExistsError):
        tensorhaul.save(NEW, bucket.root, overwrite=False)


def test_a_store_without_conditions_or_listings(bucket):
    def limited(request):
        if "If-Match" in request.headers or "If-None-Match" in request.headers:
            return 501
        return 403 if "list-type" in request.path or request.path.endswith("uploads&") else None

    bucket.fault = limited
    with pytest.raises(OSError, match="501"):
        tensorhaul.save(OLD, bucket.root, overwrite=False)
    for tensors, options in [(OLD, {}), (NEW, SHARDED), (OLD, SHARDED)]:
        tensorhaul.save(tensors, bucket.root, **options)
        assert tensorhaul.diff(bucket.root, tensors)
        assert_tidy(bucket)


def test_a_reader_that_a_save_overtakes_says_so(bucket):
    tensorhaul.save(LARGE, bucket.root, **SHARDED)
    with tensorhaul.open(bucket.root) as checkpoint:
        tensorhaul.save(NEW, bucket.root, **SHARDED)
        with pytest.raises(FileNotFoundError, match=r"newer save; load it again"):
            checkpoint["a"]


def test_quantising_from_a_bucket_to_a_bucket(bucket, tmp_path):
    from support.quantized import save_as_fp8, tiny_llama

    save_as_fp8(tiny_llama(), tmp_path / "fp8", block=(32, 32))
    tiny_llama().save_pretrained(tmp_path / "tuned")
    run("convert", tmp_path / "tuned", tmp_path / "out", "--quantize-like", tmp_path / "fp8")
    for name in ("fp8", "tuned"):
        run("convert", tmp_path / name, bucket.root + name)
    options = "--quantize-like", bucket.root + "fp8", "--max-shard-size", "20KB", "--checksums"
    run("convert", bucket.root + "tuned", bucket.root + "out", *options)
    assert tensorhaul.diff(bucket.download("out/", tmp_path / "copy"), tmp_path / "out")
    assert "quantization_config" in (tmp_path / "copy/config.json").read_text()


def test_transformers_reads_a_download_of_a_conversion(bucket, tmp_path):
    import transformers

    from support.quantized import tiny_llama

    (model := tiny_llama()).save_pretrained(tmp_path / "llama")
    run("convert", tmp_path / "llama", target := bucket.root + "llama", "--max-shard-size", "40KB")
    assert "--force" in run("convert", tmp_path / "llama", target, status=2)
    run("convert", target, target, "--dtype", "bfloat16", "--max-shard-size", "20KB", "--force")
    copy = bucket.download("llama/", tmp_path / "copy")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(copy)
    assert_same(loaded.state_dict(), model.bfloat16().state_dict())
    tensorhaul.save(OLD, copy)
    assert [file.name for file in copy.glob("model*")] == ["model.safetensors"]


def test_other_formats_and_names(bucket):
    for name in ("m.pdparams", "plain", "run/", "run"):
        tensorhaul.save(NEW, bucket.root + name)
        assert tensorhaul.diff(bucket.root + name, NEW)
    assert bucket.objects() == ["m.pdparams", "plain", "run/model.safetensors"]
    with pytest.raises(tensorhaul.UnsupportedError, match=r"one \.pdiparams file"):
        tensorhaul.save(NEW, bucket.root, format="pdiparams")


def test_a_forked_child_saves(bucket):
    tensorhaul.save(OLD, bucket.root, storage_options=bucket.options)
    code = """
        import json, os
        options = {"storage_options": json.loads(sys.argv[2])}
        tensorhaul.save({"a": np.ones(2_000_000)}, sys.argv[1], **options)
        if not os.fork():
            tensorhaul.save({"b": np.ones(2_000_000)}, sys.argv[1], **options)
            os._exit(0)
        print(os.wait()[1], *tensorhaul.load(sys.argv[1], **options))
    """
    assert run_python(code, bucket.root, json.dumps(bucket.options)) == "0 b"


def test_file_urls(tmp_path):
    url = (tmp_path / "a b").as_uri() + "/"
    tensorhaul.save(NEW, url, **SHARDED)
    assert tensorhaul.diff(url, NEW) and (tmp_path / "a b" / INDEX).exists()
    with pytest.raises(ValueError, match="file:///"):
        tensorhaul.load("file://model.safetensors")


def test_an_index_that_may_still_arrive_keeps_its_shards(bucket):
    tensorhaul.save(OLD, bucket.root, **SHARDED)
    replies = iter([504, (409, {}, b"<Error><Code>ConditionalRequestConflict</Code></Error>")])
    bucket.fault = lambda r: next(replies) if r.command == "PUT" and INDEX in r.path else None
    with pytest.raises(OSError, match="under way"):
        tensorhaul.save(NEW, bucket.root, **SHARDED)
    assert len(bucket.objects()) == 7


def test_an_object_is_not_hidden_behind_a_folder_of_its_name(bucket):
    tensorhaul.save(OLD, url := bucket.root + "last")
    with pytest.raises(NotADirectoryError):
        tensorhaul.save(NEW, url, **SHARDED)
    tensorhaul.save_state(NEW, url)
    assert tensorhaul.diff(url, NEW) and bucket.objects() == ["last"]
    tensorhaul.save_state(OLD, url := bucket.root + "other", background=True)
    tensorhaul.save(NEW, url)
    assert tensorhaul.diff(url + "/", NEW)


def test_odd_keys_beside_a_checkpoint(bucket):
    bucket.put("run//log.txt", b"kept")
    for tensors in (OLD, NEW):
        tensorhaul.save(tensors, bucket.root + "run/", **SHARDED)
    assert tensorhaul.diff(bucket.root + "run", NEW) and len(bucket.objects()) == 5


def test_keys_that_may_only_write_or_not_delete(bucket):
    bucket.fault = lambda request: 403 if request.command in ("GET", "HEAD") else None
    tensorhaul.save(OLD, bucket.root, **SHARDED)
    bucket.fault = lambda request: 403 if "delete" in request.path else None
    with pytest.warns(RuntimeWarning, match="it is saved, but"):
        tensorhaul.save(NEW, bucket.root, **SHARDED)
    assert tensorhaul.diff(bucket.root, NEW)


@pytest.mark.parametrize("url", ["s3://me:secret@b/m", "az://b/m?sv=1&sig=secret", "s3://b/a//m"])
def test_urls_that_are_refused_before_any_request(bucket, url):
    with pytest.raises(ValueError, match=r"credentials|slashes") as caught:
        tensorhaul.save(NEW, url, storage_options={"endpoint": bucket.url, "skip_signature": True})
    assert "secret" not in str(caught.value) and not bucket.requests
