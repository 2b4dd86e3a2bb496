"""A server of a folder's files that leaves its clients the cores: the kernel sends the bytes."""

import http.server
import re
import time

DELAY = 0.03


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        time.sleep(DELAY)
        path = self.server.folder / self.path.lstrip("/")
        if not path.is_file():
            self.begin(404, 0)
            return
        size = path.stat().st_size
        start, end = 0, size
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, end = int(wanted[1]), min(int(wanted[2]) + 1, size)
            self.begin(206, end - start, {"Content-Range": f"bytes {start}-{end - 1}/{size}"})
        else:
            self.begin(200, size)
        with open(path, "rb") as file:
            self.connection.sendfile(file, start, end - start)

    def begin(self, status, length, headers=()):
        self.send_response(status)
        for name, value in {"ETag": '"0"', "Content-Length": length, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
