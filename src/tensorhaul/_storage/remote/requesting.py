"""Makes requests of a server: the client for a URL, and when to try again."""

import base64
import functools
import random
import re
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.text.messages import printable, warn
from tensorhaul._storage.remote import faults
from tensorhaul._storage.remote.clients import Client
from tensorhaul._storage.remote.settings import settings_for

T = TypeVar("T")

RETRIES = 4
STALL_SECONDS = 30
_PATIENCE_SECONDS = 330  # for all of a request's pauses; the Hub's rate limits last five minutes
_WARNING_SECONDS = 1  # the user is told of a longer pause

Options = Mapping[str, Any]


class Location(NamedTuple):
    """Where an object is: a client, and a path on its server."""

    client: Client
    path: str


def retried(attempt: Callable[[], T]) -> T:
    """Call again after each fault that may pass, with growing pauses.

    This is the one retry policy. The clients' own are off, as they would multiply it.
    """
    tries = 0
    paused = 0.0
    while True:
        try:
            return attempt()
        except faults.PassingError as fault:
            # Jitter keeps many readers apart; a seeded generator is the user's, and left alone.
            backoff = min(5, 0.2 * 3**tries) * random.SystemRandom().uniform(0.5, 1)
            pause = fault.seconds + backoff
            tries += 1
            paused += pause
            if tries > RETRIES or paused > _PATIENCE_SECONDS:
                raise fault.final from None
            if fault.seconds > _WARNING_SECONDS:
                name = printable(str(fault.final.filename))
                warn(f"{name}: the server limits requests, and asks to wait {fault.seconds} s")
        cancellation.sleep(pause)


def request(name: str, call: Callable[[], T]) -> T:
    """As `request_once`, with retries."""
    return retried(lambda: request_once(name, call))


def request_once(name: str, call: Callable[[], T], ranged: bool = False) -> T:
    """Make a client's call so that it can be interrupted, and raises our errors about `name`."""
    with faults.translating(name, ranged):
        return cancellation.detached(call)


# Kept, as making one loads the system's certificates and starts a pool of connections.
_client = functools.lru_cache(maxsize=64)(Client)


def location(
    url: str, authorization: str | None = None, options: Options | None = None
) -> Location:
    """The client and path for a URL. A login in the URL takes the place of `authorization`."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    base = f"{scheme}://{host}"
    if scheme.startswith("http"):
        login, _, host = host.rpartition("@")
        if login:
            credentials = base64.b64encode(urllib.parse.unquote_to_bytes(login))
            authorization = f"Basic {credentials.decode()}"
        base = f"{scheme}://{host}"
        if not re.fullmatch(r"[\w./-]*", path, re.ASCII):  # signed or escaped: keep it as it is
            base = f"{base}/{path}"
            path = ""
    settings = settings_for(base, options or {})
    return Location(_client(base, authorization, STALL_SECONDS, settings), path)
