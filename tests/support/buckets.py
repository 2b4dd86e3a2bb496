"""An S3 server on loopback, behind a relay that can be slow, fail, or pose as another region."""

import contextlib
import functools
import http.client
import http.server
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time

import boto3

from support.launching import free_ports
from support.servers import Server

KIND = os.environ.get("TENSORHAUL_TEST_S3", "moto")
KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy"}


def isolated_environment():
    """Without the user's AWS settings, and with no look-up of an instance's credentials."""
    files = dict.fromkeys(
        ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull
    )
    kept = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
    return kept | files | {"AWS_EC2_METADATA_DISABLED": "true"}


@functools.cache  # making a client takes longer than most tests
def client_of(endpoint, config=None):
    keys = {f"aws_{key}": value for key, value in KEYS.items()}
    return boto3.Session(**keys).client("s3", "us-east-1", endpoint_url=endpoint, config=config)


def _command(kind, folder):
    port, *others = free_ports(8)
    if kind == "moto":
        return port, [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    names = [f"{part}.port{end}" for part in ("master", "volume", "filer") for end in ("", ".grpc")]
    ports = [f"-{name}={n}" for name, n in zip([*names, "s3.port.grpc"], others, strict=True)]
    flags = "-s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0"
    room = "-volume.max=2000 -master.volumeSizeLimitMB=1024"
    return port, [
        "weed",
        "server",
        f"-dir={folder}",
        f"-s3.port={port}",
        *ports,
        *flags.split(),
        *room.split(),
    ]


@contextlib.contextmanager
def s3_server(kind=KIND):
    """Gives its endpoint. The other kind is "seaweedfs", whose `weed` has to be on the PATH."""
    environment = isolated_environment() | {f"AWS_{k.upper()}": v for k, v in KEYS.items()}
    with tempfile.TemporaryDirectory() as folder:
        port, command = _command(kind, folder)
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen(command, env=environment, cwd=folder, **quiet) as process:
            try:
                while process.poll() is None:
                    with (
                        contextlib.suppress(OSError),
                        socket.create_connection(("127.0.0.1", port)),
                    ):
                        break
                    time.sleep(0.1)
                assert process.poll() is None, command
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()


class Bucket(Server):
    """A new bucket. `fault` maps a request to None, a status, a whole reply, or "lose reply"."""

    def __init__(self, endpoint, delay=0):
        super().__init__(delay=delay)
        self.RequestHandlerClass, self.upstream = _Relay, endpoint.partition("://")[2]
        self.client, self.name = client_of(endpoint), f"bucket-{secrets.token_hex(4)}"
        self.client.create_bucket(Bucket=self.name)
        self.root, self.options = f"s3://{self.name}/", KEYS | {"endpoint": self.url}

    def objects(self):
        return [
            item["Key"]
            for item in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        ]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def unfinished(self):
        found = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return [upload["Key"] for upload in found]

    def download(self, prefix, folder):
        for key in self.objects():
            if key.startswith(prefix):
                (path := folder / key.removeprefix(prefix)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                path.write_bytes(self.get(key))
        return folder


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_expect_100(self):
        del self.headers["Expect"]
        return super().handle_expect_100()

    def relay(self):
        self.body = body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers, len(body)))
        time.sleep(self.server.delay)
        fault = self.server.fault(self)
        if isinstance(fault, int):
            fault = fault, {}, b""
        if not isinstance(fault, tuple):
            with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                answer = reply.status, dict(reply.headers), reply.read()
            fault = (503, {}, b"") if fault == "lose reply" else answer
        status, headers, data = fault
        self.send_response_only(status)
        if self.command != "HEAD" or "Content-Length" not in headers:
            headers = headers | {"Content-Length": len(data)}
        for name, value in (headers | self.server.extra_headers).items():
            if name not in ("Connection", "Transfer-Encoding"):
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data if self.command != "HEAD" else b"")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
