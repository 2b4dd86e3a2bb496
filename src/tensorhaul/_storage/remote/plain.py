"""Requests through urllib, for replies that obstore refuses: those with headers beyond ASCII."""

import contextlib
import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping

from tensorhaul._storage.remote import faults
from tensorhaul._storage.remote.replies import Refusal, code_in


def _refusal_of(reply: urllib.error.HTTPError) -> Refusal:
    body = b""
    with contextlib.closing(reply), contextlib.suppress(OSError, http.client.HTTPException):
        body = reply.read(4096)
    return Refusal(reply.code, code_in(body.decode(errors="replace")))


class PlainReply:
    """With those parts of obstore's reply that are used."""

    def __init__(
        self, url: str, headers: Mapping[str, str], span: tuple[int, int] | None, timeout: float
    ) -> None:
        request = urllib.request.Request(url)
        for name, value in headers.items():
            request.add_unredirected_header(name, value)
        if span:
            request.add_header("Range", f"bytes={span[0]}-{span[1] - 1}")
        try:
            self._reply = urllib.request.urlopen(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            raise faults.StatusError(_refusal_of(error)) from None
        except (OSError, http.client.HTTPException):
            raise faults.BrokenError from None
        self.attributes = found = self._reply.headers
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", found.get("Content-Range", ""))
        if span and (sent is None or int(sent[1]) != span[0]):
            self._reply.close()
            raise faults.RangeError
        size = int(sent[2]) if sent else self._reply.length or 0
        self.meta = {"size": size, "e_tag": found["ETag"], "last_modified": found["Last-Modified"]}

    def stream(self, min_chunk_size: int) -> Iterator[bytes]:
        try:
            with self._reply as reply:
                yield from iter(lambda: reply.read(min_chunk_size), b"")
                if reply.length:
                    raise faults.BrokenError
        except (OSError, http.client.HTTPException):
            raise faults.BrokenError from None
