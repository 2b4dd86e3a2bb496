"""Requests through urllib, where obstore does not serve.

It refuses replies with headers beyond ASCII. And it hands a body over in buffers of its own, which
costs more than the transfer does when there is nothing to decrypt.
"""

import contextlib
import datetime
import email.utils
import http.client
import re
import socket
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorhaul._storage.remote import faults
from tensorhaul._storage.remote.replies import Refusal, code_in


def _refusal_of(reply: urllib.error.HTTPError) -> Refusal:
    body = b""
    with contextlib.closing(reply), contextlib.suppress(OSError, http.client.HTTPException):
        body = reply.read(4096)
    return Refusal(reply.code, code_in(body.decode(errors="replace")))


def _date_of(headers: http.client.HTTPMessage) -> datetime.datetime:
    """As obstore gives it, since its replies and these are compared."""
    with contextlib.suppress(ValueError):
        date = email.utils.parsedate_to_datetime(headers.get("Last-Modified", ""))
        return date if date.tzinfo else date.replace(tzinfo=datetime.UTC)
    return datetime.datetime.fromtimestamp(0, datetime.UTC)


class RedirectedError(Exception):
    pass


class _RefusingRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, _request: object, reply: Any, *_: object) -> None:
        reply.close()
        raise RedirectedError


def opener_for_one_server() -> urllib.request.OpenerDirector:
    """Plain HTTP alone, which spares loading the system's certificates."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPErrorProcessor())
    opener.add_handler(urllib.request.HTTPDefaultErrorHandler())
    opener.add_handler(_RefusingRedirects())
    return opener


class PlainReply:
    """With those parts of obstore's reply that are used."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        span: tuple[int, int] | None,
        timeout: float,
        send: Callable[..., Any] = urllib.request.urlopen,
    ) -> None:
        request = urllib.request.Request(url)
        for name, value in headers.items():
            request.add_unredirected_header(name, value)
        if span:
            request.add_header("Range", f"bytes={span[0]}-{span[1] - 1}")
        try:
            self._reply = send(request, timeout=timeout)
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
        self.meta = {"size": size, "e_tag": found["ETag"], "last_modified": _date_of(found)}

    def stream(self, min_chunk_size: int) -> Iterator[bytes]:
        with self._body() as body:
            yield from iter(lambda: body.read(min_chunk_size), b"")
            if body.length:
                raise faults.BrokenError

    def read_into(self, out: memoryview) -> int:
        """Receive the body with no copy. Returns the bytes that came, or -1 for too many."""
        with self._body() as body:
            count = body.readinto(out)
            if count < len(out) and body.length:
                raise faults.BrokenError
            return -1 if body.read(1) else count

    def close(self) -> None:
        self._reply.close()

    def connection(self) -> socket.socket | None:
        """A second handle, through which another thread can end a read; None if none is left."""
        if self._reply.isclosed():
            return None
        return socket.fromfd(self._reply.fileno(), socket.AF_INET, socket.SOCK_STREAM)

    @contextlib.contextmanager
    def _body(self) -> Iterator[http.client.HTTPResponse]:
        try:
            with self._reply as body:
                yield body
        except (OSError, http.client.HTTPException):
            raise faults.BrokenError from None
