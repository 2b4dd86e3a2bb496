"""An HTTP server on loopback that can be slow, rude or wrong, and can pose as the Hub."""

import gzip
import http.server
import re
import socket
import ssl
import struct
import threading
import time
import urllib.parse
import zlib


class Server(http.server.ThreadingHTTPServer):
    """Serves `files`. `fault` maps a request to the name of a misbehaviour, a status, or None."""

    request_queue_size = 128
    daemon_threads = True

    def __init__(self, files=None, delay=0, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.delay, self.fault = dict(files or {}), delay, lambda request: None
        self.requests, self.sent, self.extra_headers = [], 0, {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        # A request that meets "hold" or "hold body" says so, and goes on once released.
        self.holding, self.released = threading.Event(), threading.Event()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
            self.url = self.url.replace("http", "https")
        self.connections = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def get_request(self):
        self.connections += 1
        return super().get_request()

    def handle_error(self, request, client_address):
        """Clients hang up on bad replies, as they should."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def hold(self):
        self.server.holding.set()
        self.server.released.wait(60)

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        headers |= self.server.extra_headers | {"Content_Length": length or len(body)}
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            if self.fault == "hold body":
                self.wfile.write(body[: len(body) // 2])
                self.hold()
                body = body[len(body) // 2 :]
            self.wfile.write(body)

    def do_GET(self):
        server = self.server
        server.requests.append((self.path, {k.lower(): v for k, v in self.headers.items()}))
        time.sleep(server.delay)
        fault = self.fault = server.fault(self)
        data = server.files.get(urllib.parse.unquote(self.path.partition("?")[0])[1:])
        if isinstance(fault, int) or (data is None and not str(fault).startswith("http")):
            status = fault if isinstance(fault, int) else 404
            return self.reply(status, f"{self.path} {self.headers}".encode())
        if str(fault).startswith("http"):
            return self.reply(302, Location=fault)
        if fault == "stall":
            time.sleep(3)
        elif fault == "hold":
            self.hold()
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return socket.close(self.connection.detach())
        elif fault == "not http":
            return self.wfile.write(b"SSH-2.0\r\n\r\n")
        headers = {"ETag": f'"{zlib.crc32(data[:4096])}-{zlib.crc32(data[-4096:])}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted is None or fault == "no ranges":
            return self.reply(200, data, **headers)
        start, end = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
        if start >= len(data):
            return self.reply(416)
        if fault == "other range":
            start += 1
        body, length = memoryview(data)[start:end], None
        if fault == "gzip":
            body, headers = gzip.compress(body), headers | {"Content_Encoding": "gzip"}
        elif fault in ("short", "hang up"):
            body, length = body[: len(body) // 2], len(body) if fault == "hang up" else None
            self.close_connection = True
        self.reply(
            206, body, length, Content_Range=f"bytes {start}-{end - 1}/{len(data)}", **headers
        )

    do_HEAD = do_GET
