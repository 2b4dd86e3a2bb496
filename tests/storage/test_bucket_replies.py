"""What a bucket's error replies mean. Each goes through the real obstore, whose text we read."""

import json
import os
import pathlib
import re
import socket
import sys
import tomllib

import botocore.loaders
import botocore.utils
import obstore
import pytest
from botocore.retries import standard
from packaging.requirements import Requirement

import tensorhaul
from tensorhaul._common.runtime import cancellation
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._storage.remote import clients, requesting, upload

from support import floats, simulated_gpu
from support.servers import Server

OLD, NEW, RIVAL = ({name: floats(50, seed=seed) for name in "ab"} for seed in (0, 1, 2))
LARGE = {"a": floats(upload.PART // 4 + 1000)}
SHARDED = {"max_shard_size": 200}
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def one_retry_and_no_pause(monkeypatch):
    monkeypatch.setattr(requesting, "RETRIES", 1)
    monkeypatch.setitem(clients._UPLOAD_RETRIES, "max_retries", 1)
    monkeypatch.setattr(cancellation, "sleep", lambda seconds: None)


def reply(status, code=None):
    body = f"<?xml version='1.0'?>\n<Error><Code>{code}</Code><Message>No.</Message></Error>"
    return status, {}, body.encode() if code else b""


def refusing_each_key(code):
    """S3 answers a request to delete with 200, and with an error for each key that it kept."""

    def answer(request):
        keys = re.findall("<Key>.*?</Key>", request.body.decode())
        rows = (f"<Error>{key}<Code>{code}</Code><Message>No.</Message></Error>" for key in keys)
        return 200, {}, f"<DeleteResult>{''.join(rows)}</DeleteResult>".encode()

    return answer


def answer_always(bucket, is_chosen, answer):
    """`answer` is a reply, or makes one from the request."""

    def fault(request):
        if is_chosen(request):
            return answer(request) if callable(answer) else answer

    bucket.fault = fault


def answer_once(bucket, is_chosen, answer):
    """Gives a list that is empty once the answer was sent."""
    due = [True]
    answer_always(bucket, lambda request: due and is_chosen(request) and due.pop(), answer)
    return due


def is_index_write(request):
    return request.command == "PUT" and request.path.endswith(INDEX)


def is_deletion(request):
    return request.path.endswith("?delete")


def is_part(request):
    return "partNumber" in request.path


REQUESTS = {
    "shard": lambda request: request.command == "PUT" and "-save-" in request.path,
    "index": is_index_write,
    "listing": lambda request: "list-type" in request.path,
    "read": lambda request: request.command == "GET" and "Range" in request.headers,
    "deletion": is_deletion,
}


def retried_by_botocore():
    """The statuses and codes of its standard mode, and of its legacy mode's rules for S3."""
    transient = standard.TransientRetryableChecker
    found = {(status, None) for status in transient._TRANSIENT_STATUS_CODES}
    codes = [
        *transient._TRANSIENT_ERROR_CODES,
        *standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES,
        *botocore.utils.INVALID_CREDENTIAL_ERROR_CODES,
    ]
    found.update((status, code) for code in codes for status in (400, 403))
    legacy = botocore.loaders.Loader().load_data("_retry")
    for rules in (legacy["retry"]["__default__"], legacy["retry"]["s3"]["__default__"]):
        for policy in rules["policies"].values():
            policy = legacy["definitions"].get(policy.get("$ref"), policy)
            if when := policy["applies_when"].get("response"):
                found.add((when.get("http_status_code", 400), when.get("service_error_code")))
    return sorted(found, key=str)


def test_whatever_botocore_retries_is_retried(bucket):
    url = bucket.root + "m.safetensors"
    refusals = retried_by_botocore()
    assert {(400, "RequestTimeout"), (400, "BadDigest"), (429, None)} <= set(refusals)
    for number, refusal in enumerate(refusals):
        tensors = {"a": floats(3, seed=number)}
        due = answer_once(bucket, lambda request: request.command == "PUT", reply(*refusal))
        tensorhaul.save(tensors, url)
        assert not due and bucket.get("m.safetensors") == tensorhaul.dumps(tensors), refusal


def test_every_kind_of_request_is_retried(bucket):
    cases = [(kind, reply(400, "RequestTimeout")) for kind in REQUESTS]
    cases += [
        ("listing", reply(403, "RequestThrottled")),
        ("listing", (200, {}, b"<ListBucketResult><Contents><Ke")),
        ("index", reply(200, "InternalError")),
        ("deletion", reply(200, "InternalError")),
        ("deletion", refusing_each_key("InternalError")),
        ("deletion", refusing_each_key("SlowDown")),
        ("deletion", (200, {}, b"<DeleteResult><Deleted><Ke")),
    ]
    tensorhaul.save(OLD, bucket.root, **SHARDED)
    for number, (kind, answer) in enumerate(cases):
        tensors = {name: floats(50, seed=number) for name in "ab"}
        due = answer_once(bucket, REQUESTS[kind], answer)
        tensorhaul.save(tensors, bucket.root, **SHARDED)
        assert not due and tensorhaul.diff(bucket.root, tensors), (kind, answer)
        assert len(bucket.objects()) == 3


def test_a_listing_through_botocore_is_retried(bucket):
    bucket.put("run//log.txt", b"obstore refuses to list this")
    tensorhaul.save(OLD, bucket.root + "run/", **SHARDED)
    due = answer_once(bucket, lambda request: "encoding-type" in request.path, reply(503))
    with pytest.raises(FileExistsError):
        tensorhaul.save(NEW, bucket.root + "run/", overwrite=False)
    assert not due
    bucket.fault = lambda request: reply(503) if "encoding-type" in request.path else None
    with pytest.raises(OSError, match="503"):  # and is not taken for a lack of permission
        tensorhaul.save(NEW, bucket.root + "run/")


@pytest.mark.parametrize(
    ("is_chosen", "options"),
    [
        (is_part, {}),
        (is_part, {"checksums": True}),
        (is_part, {"overwrite": False}),
        (lambda request: request.command == "POST" and "uploads" in request.path, {}),
        (lambda request: request.command == "POST" and "uploadId" in request.path, {}),
    ],
)
def test_an_upload_in_parts_starts_again(bucket, is_chosen, options):
    due = answer_once(bucket, is_chosen, reply(400, "RequestTimeout"))
    told = []
    tensorhaul.save(LARGE, bucket.root, progress=lambda *both: told.append(both), **options)
    assert not due and tensorhaul.diff(bucket.root, LARGE)
    assert bucket.objects() == ["model.safetensors"] and not bucket.unfinished()
    assert told[-1] == (LARGE["a"].nbytes,) * 2


@pytest.mark.parametrize("checksums", [False, True])
def test_a_group_cannot_start_again_and_leaves_nothing(bucket, monkeypatch, checksums):
    monkeypatch.setattr(frameworks, "process_group", lambda group: group)
    group = simulated_gpu.Group(simulated_gpu.Adapter(), simulated_gpu.Network(1), 0)
    answer_once(bucket, is_part, reply(400, "RequestTimeout"))
    with pytest.raises(tensorhaul.GroupError, match="400 RequestTimeout"):
        tensorhaul.save(LARGE, bucket.root, group=group, checksums=checksums)
    assert bucket.objects() == bucket.unfinished() == []
    tensorhaul.save(LARGE, bucket.root, group=group, checksums=checksums)
    assert tensorhaul.diff(bucket.root, LARGE) and tensorhaul.verify(bucket.root)


def test_a_shard_that_fails_early_starts_again_but_not_for_ever(bucket):
    tensors = {"a": floats(upload.PART + 1), "b": floats(3)}
    due = answer_once(bucket, lambda request: request.command == "POST", reply(400, "Throttling"))
    tensorhaul.save(tensors, bucket.root, **SHARDED)
    assert not due and tensorhaul.diff(bucket.root, tensors)
    bucket.fault = lambda request: reply(400, "RequestTimeout") if is_part(request) else None
    with pytest.raises(OSError, match="400 RequestTimeout; try again later"):
        tensorhaul.save(LARGE | OLD | {"c": LARGE["a"]}, bucket.root, **SHARDED)
    assert tensorhaul.diff(bucket.root, tensors) and not bucket.unfinished()


@pytest.mark.parametrize("tensors", [NEW, LARGE], ids=["small", "large"])
def test_expired_keys_are_looked_up_again(bucket, tmp_path, tensors):
    def issue(key):
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "dummy"}
        (tmp_path / "keys").write_text(json.dumps(keys))

    def refuse_the_first_keys(request):
        if request.command != "GET" and "=first/" in request.headers["Authorization"]:
            issue("second")
            return reply(400, "ExpiredToken")

    issue("first")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys\n")
    os.environ["AWS_CONFIG_FILE"] = str(tmp_path / "config")
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    bucket.fault = refuse_the_first_keys
    tensorhaul.save(tensors, bucket.root)
    assert tensorhaul.diff(bucket.root, tensors)
    bucket.fault = lambda request: reply(400, "ExpiredToken")
    with pytest.raises(OSError, match="credentials have expired"):
        tensorhaul.load(bucket.root)


@pytest.mark.parametrize("replaces", [False, True])
def test_no_other_reply_drops_the_condition(bucket, replaces):
    codes = "InvalidArgument", "InvalidRequest", "BadDigest", "RequestTimeout", None
    refusals = [(400, code) for code in codes]
    refusals += [(status, None) for status in (304, 403, 404, 405, 409, 411, 412, 500, 505)]
    if replaces:
        tensorhaul.save(OLD, bucket.root, **SHARDED)
    for refusal in refusals:
        bucket.fault = lambda request, why=refusal: reply(*why) if is_index_write(request) else None
        bucket.requests.clear()
        with pytest.raises(OSError):
            tensorhaul.save(NEW, bucket.root, **SHARDED)
        writes = [h for verb, path, h, _ in bucket.requests if verb == "PUT" and INDEX in path]
        condition = "If-Match" if replaces else "If-None-Match"
        assert writes and all(condition in headers for headers in writes), refusal


def test_a_rival_that_wins_during_a_timeout_stays_whole(bucket):
    tensorhaul.save(OLD, bucket.root, **SHARDED)
    due = [reply(400, "RequestTimeout")]

    def overtake(request):
        if is_index_write(request) and due:
            answer = due.pop()
            tensorhaul.save(RIVAL, bucket.root, **SHARDED)
            return answer

    bucket.fault = overtake
    with pytest.raises(OSError, match="Another save replaced"):
        tensorhaul.save(NEW, bucket.root, **SHARDED)
    assert tensorhaul.diff(bucket.root, RIVAL) and len(bucket.objects()) == 3


@pytest.mark.parametrize("refusal", [(501, "NotImplemented"), (400, "NotImplemented"), None])
def test_a_store_that_says_it_has_no_conditions(bucket, refusal):
    def refuse_conditions(request):
        if "If-Match" in request.headers or "If-None-Match" in request.headers:
            return reply(*refusal)

    bucket.fault = refuse_conditions
    options = SHARDED | {"storage_options": {} if refusal else {"conditional_put": "disabled"}}
    with pytest.raises(OSError, match="without conditional writes"):
        tensorhaul.save(OLD, bucket.root, overwrite=False, **options)
    for tensors in (OLD, NEW):
        tensorhaul.save(tensors, bucket.root, **options)
        assert tensorhaul.diff(bucket.root, tensors) and len(bucket.objects()) == 3


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["one", "shards"])
def test_old_objects_that_stay_are_a_warning(bucket, options):
    for answer in (405, 503, refusing_each_key("AccessDenied"), refusing_each_key("Novel")):
        tensorhaul.save(OLD, bucket.root, **SHARDED)
        assert len(bucket.objects()) == 3  # what the last round left is gone
        answer_always(bucket, is_deletion, answer)
        with pytest.warns(RuntimeWarning, match=r"it is saved, but.*[45]0\d"):
            tensorhaul.save(NEW, bucket.root, **options)
        assert tensorhaul.diff(bucket.root, NEW)
        bucket.fault = lambda request: None


def test_a_copys_source_that_stays_is_a_warning(bucket):
    bucket.fault = lambda request: 403 if is_deletion(request) else None
    with pytest.warns(RuntimeWarning, match="it is saved, but"):
        tensorhaul.save(LARGE, bucket.root, overwrite=False)
    assert tensorhaul.diff(bucket.root, LARGE)


def test_an_old_file_that_hides_the_new_shards_is_an_error(bucket):
    tensorhaul.save(OLD, bucket.root)
    answer_always(bucket, is_deletion, refusing_each_key("AccessDenied"))
    with pytest.raises(PermissionError, match=r"still get this old file.*/model.safetensors'"):
        tensorhaul.save(NEW, bucket.root, **SHARDED)
    assert tensorhaul.diff(bucket.root, OLD)


def test_an_objects_name_is_not_taken_for_the_reply(bucket):
    for name in ("status code: 503", "NoSuchBucket", "OperationAborted", "<Code>SlowDown</Code>"):
        with pytest.raises(FileNotFoundError, match="no such file"):
            tensorhaul.load(f"{bucket.root}{name}.safetensors")


def test_obstores_words_for_a_connection_that_fails(bucket):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/m.safetensors"
        with pytest.raises(OSError, match="connection is refused"):
            tensorhaul.load(url)
    bucket.fault = lambda request: 302
    with pytest.raises(OSError, match="redirect leads nowhere"):
        tensorhaul.load(f"{bucket.url}/m.safetensors")


def test_obstores_words_for_a_port_without_tls():
    class Plain(Server):
        def finish_request(self, request, client_address):
            request.recv(4096)
            request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with Plain() as server, pytest.raises(OSError, match="TLS handshake is refused"):
        tensorhaul.load(server.url.replace("http", "https") + "/m.safetensors")


def test_obstores_words_for_a_credential_service_that_gives_none(bucket):
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    bucket.fault = lambda request: 404
    stand_in = {"metadata_endpoint": bucket.url}
    with pytest.raises(OSError, match="No credentials are set"):
        tensorhaul.load(bucket.root + "m.safetensors", storage_options=stand_in)
    assert {path for _, path, _, _ in bucket.requests} == {"/latest/api/token"}


def test_words_that_loopback_cannot_provoke_are_in_obstore():
    library = pathlib.Path(sys.modules["obstore._obstore"].__file__).read_bytes()
    phrases = "dns error", "failed to lookup address", "/computeMetadata/v1/", "/metadata/identity/"
    assert [phrase for phrase in phrases if phrase.encode() not in library] == []


def test_only_the_tested_series_of_obstore_is_allowed():
    project = tomllib.loads((pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text())
    wanted = map(Requirement, project["project"]["optional-dependencies"]["remote"])
    [allowed] = [each.specifier for each in wanted if each.name == "obstore"]
    major, minor = map(int, obstore.__version__.split(".")[:2])
    assert obstore.__version__ in allowed and f"{major}.{minor + 1}" not in allowed
