"""Just enough of S3 for uploads, in memory. It hashes nothing, so it leaves clients the cores."""

import http.server
import re
import time
import urllib.parse

DELAY = 0.03


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(DELAY)
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))
        status, data, headers = self.result(url.path.partition("bucket")[2][1:], query, body)
        self.send_response(status)
        for name, value in (headers | {"ETag": '"0"', "Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.send_header("Last-Modified", self.date_time_string(0))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_DELETE = answer

    def result(self, key, query, body):
        objects, parts = self.server.objects, self.server.parts
        if self.command == "DELETE":  # of the bucket
            objects.clear()
            return 204, b"", {}
        if self.command == "PUT":
            parts.setdefault(key, {})[int(query.get("partNumber", 0))] = body
        if self.command != "GET":
            if "partNumber" not in query and "uploads" not in query:
                objects[key] = parts.pop(key)
            return 200, b'<Result><UploadId>0</UploadId><ETag>"0"</ETag></Result>', {}
        if not key:
            rest = "<Size>0</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
            listed = "".join(f"<Contents><Key>{key}</Key>{rest}</Contents>" for key in objects)
            return 200, f"<Result>{listed}</Result>".encode(), {}
        if key not in objects:
            return 404, b"", {}
        if len(objects[key]) > 1:
            objects[key] = {0: b"".join(part for _, part in sorted(objects[key].items()))}
        (whole,) = objects[key].values()
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        data = memoryview(whole)[start : last + 1]
        return 206, data, {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{len(whole)}"}


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.parts = {}, {}
