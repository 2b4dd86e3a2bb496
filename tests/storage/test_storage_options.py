"""Buckets, as their users have set them up."""

import datetime
import hashlib
import json
import os
import re
import sys

import pytest

import tensorhaul

from support import assert_same, floats, run_python
from support.buckets import Bucket
from support.servers import Server
from support.shell import run

ARRAYS = {"a": floats(3, 4), "b": floats(2_200_000)}
SMALL = {"a": ARRAYS["a"]}


def signers(bucket):
    """The key, region and token of each request since the last call."""
    found = {
        (*re.search(r"=(\w+)/\d+/([\w-]+)", h["Authorization"]).groups(), h["X-Amz-Security-Token"])
        for _, _, h, _ in bucket.requests
    }
    bucket.requests.clear()
    return found


@pytest.fixture
def home(bucket, tmp_path):
    """No keys are in the environment. moto takes any."""
    for key in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL"):
        del os.environ[f"AWS_{key}"]
    os.environ["HOME"] = str(tmp_path)
    os.environ["AWS_CONFIG_FILE"] = str(tmp_path / "config")
    os.environ["AWS_SHARED_CREDENTIALS_FILE"] = str(tmp_path / "credentials")
    bucket.put("model.safetensors", tensorhaul.dumps(SMALL))
    return tmp_path


def test_every_call_takes_them_and_they_win_over_the_environment(bucket, tmp_path):
    with Server() as wrong:
        os.environ |= {"AWS_ENDPOINT_URL_S3": wrong.url, "AWS_SESSION_TOKEN": "stale"}
        url, given = bucket.root, {"storage_options": bucket.options | {"aws_region": "eu-west-1"}}
        with tensorhaul.Writer(url, **given) as writer:
            writer.add("a", SMALL["a"])
        tensorhaul.convert(url, url + "copy/", **given)
        tensorhaul.save_state(SMALL, url + "state/", background=True, **given).result()
        assert_same(tensorhaul.load_state(url + "state/", **given), SMALL)
        assert_same(tensorhaul.load([url], **given), SMALL)
        assert_same(dict(tensorhaul.stream(url, **given)), SMALL)
        assert_same(dict(tensorhaul.open(url, **given)), SMALL)
        assert not tensorhaul.load_into({"a": SMALL["a"] * 0}, url, **given).missing
        assert tensorhaul.verify(url, **given) and tensorhaul.diff(url, url + "copy", **given)
        flags = [f"--storage-option={k}={v}" for k, v in given["storage_options"].items()]
        for command in ("inspect", "verify", "meta"):
            run(command, url, *flags)
        run("merge", url, url + "copy", url + "merged/", *flags)
        run("diff", url, url + "merged", *flags)
    assert signers(bucket) == {("dummy", "eu-west-1", None)} and not wrong.requests


def test_each_url_has_its_own(bucket, s3_endpoint):
    tensorhaul.save(SMALL, bucket.root)
    with Bucket(s3_endpoint) as other:
        options = {"region": "eu-west-1", other.root: {"endpoint_url": other.url}}
        options[bucket.root[:-2]] = {"endpoint": other.url}  # another bucket
        tensorhaul.convert(bucket.root, other.root, storage_options=options)
        assert signers(other) == {("dummy", "eu-west-1", None)}
        run(
            "diff", bucket.root, other.root, "--storage-option", f"{other.root}endpoint={other.url}"
        )
        assert other.requests and not any(other.name in request[1] for request in bucket.requests)


def test_profiles(bucket, home):
    helper = home / "helper.py"
    keys = {"Version": 1, "AccessKeyId": "made", "SecretAccessKey": "dummy", "SessionToken": "t"}
    helper.write_text(f"print({json.dumps(keys)!r})")
    (home / "config").write_text(
        f"[default]\nendpoint_url = {bucket.url}\n"
        "[profile work]\nregion = eu-north-1\nservices = own\n"
        f"credential_process = {sys.executable} {helper}\n"
        f"[services own]\ns3 =\n  endpoint_url = {bucket.url}\n"
    )
    for key in ("first", "renewed"):
        (home / "credentials").write_text(
            f"[default]\naws_access_key_id = {key}\naws_secret_access_key = dummy"
        )
        assert_same(tensorhaul.load(bucket.root), SMALL)
        assert signers(bucket) == {(key, "us-east-1", None)}
    tensorhaul.save(SMALL, bucket.root, storage_options={"profile": "work"})
    os.environ["AWS_PROFILE"] = "work"
    assert_same(tensorhaul.load(bucket.root), SMALL)
    assert signers(bucket) == {("made", "eu-north-1", "t")}
    with pytest.raises(PermissionError, match=r"\(other\) could not be found"):
        tensorhaul.load(bucket.root, storage_options={"profile": "other"})


def test_single_sign_on(bucket, home):
    start, end = "https://example.invalid/start", datetime.datetime(2100, 1, 1)
    role = {"accessKeyId": "sso", "secretAccessKey": "dummy", "sessionToken": "t"}
    reply = {"roleCredentials": role | {"expiration": int(end.timestamp() * 1000)}}
    with Server({"federation/credentials": json.dumps(reply).encode()}) as portal:
        os.environ |= {"AWS_ENDPOINT_URL_SSO": portal.url, "AWS_ENDPOINT_URL": bucket.url}
        (home / "config").write_text(
            f"[default]\nsso_start_url = {start}\nsso_region = us-east-1\n"
            "sso_account_id = 123456789012\nsso_role_name = reader"
        )
        code = "print(*tensorhaul.load(sys.argv[1]))"
        assert "aws sso login" in run_python(
            f"try: {code}\nexcept OSError as e: print(e)", bucket.root
        )
        token = home / f".aws/sso/cache/{hashlib.sha1(start.encode()).hexdigest()}.json"
        token.parent.mkdir(parents=True)
        token.write_text(json.dumps({"accessToken": "dummy", "expiresAt": f"{end.isoformat()}Z"}))
        assert run_python(code, bucket.root) == "a"
    assert signers(bucket) == {("sso", "us-east-1", "t")}


def test_without_credentials(bucket, home):
    os.environ["AWS_ENDPOINT_URL"] = bucket.url
    with pytest.raises(PermissionError, match=r"No AWS credentials.*AWS_SKIP_SIGNATURE"):
        tensorhaul.load(bucket.root)
    bucket.client.put_object_acl(Bucket=bucket.name, Key="model.safetensors", ACL="public-read")
    assert_same(tensorhaul.load(bucket.root, storage_options={"skip_signature": True}), SMALL)
    assert not any("Authorization" in headers for _, _, headers, _ in bucket.requests)


@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_a_bucket_in_another_region(bucket, status, code):
    body = f"<Error><Code>{code}</Code><Region>eu-west-3</Region></Error>".encode()
    moved, bucket.extra_headers = (status, {}, body), {"x-amz-bucket-region": "eu-west-3"}
    bucket.fault = lambda request: (
        None if "eu-west-3" in request.headers["Authorization"] else moved
    )
    tensorhaul.save(ARRAYS, bucket.root + "m.safetensors")
    found = tensorhaul.load(bucket.root + "m.safetensors", storage_options={"region": "us-west-2"})
    assert_same(found, ARRAYS)


@pytest.mark.parametrize("variable", ["AWS_PROXY_URL", "HTTP_PROXY", None])
def test_a_proxy(bucket, variable):
    with Server() as proxy:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ |= {variable: proxy.url} if variable else {}
        options = {} if variable else {"client_options": {"proxy_url": proxy.url}}
        with pytest.raises(FileNotFoundError):
            tensorhaul.load(bucket.root + "m.safetensors", storage_options=options)
    assert proxy.requests and not bucket.requests


def test_mistakes(bucket):
    for url in ("s3://absent", "s3://absent/run", "s3://absent/m.safetensors"):
        with pytest.raises(FileNotFoundError, match="no such bucket"):
            tensorhaul.load(url)
        with pytest.raises(FileNotFoundError, match="no such bucket"):
            tensorhaul.save(SMALL, url)
    with pytest.raises(ValueError, match="'regoin' is not a storage option"):
        tensorhaul.load(bucket.root, storage_options={"regoin": "eu-west-1"})
    with pytest.raises(ValueError, match="secret_access_key"):
        tensorhaul.load(bucket.root, storage_options={"access_key_id": "dummy"})
    with pytest.raises(TypeError, match="mapping"):
        tensorhaul.load(bucket.root, storage_options="eu-west-1")
    said = run("inspect", bucket.root, "--storage-option", "hunter2", status=2)
    assert "KEY=VALUE" in said and "hunter2" not in said
