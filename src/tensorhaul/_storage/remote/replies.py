"""A server's refusal, as read from the text of obstore's errors, which have no fields for it.

The wording is that of the versions that pyproject.toml allows.
"""

import re
from typing import NamedTuple

# An object's name is in the text too, so each pattern takes in the words around what it wants.
_REFUSED_REQUEST = re.compile(
    r"Error performing [A-Z]+ \S+ in .*? - Server returned "
    r"(?:non-2xx status code: (?P<status>\d+)|error response)(?P<body>(?s:.*))"
)
_REFUSED_KEY = re.compile(r"request failed for key .* \(code: (?P<code>\w+)\)$", re.M)
_CODE = re.compile(r"<Code>\s*(\w+)\s*</Code>")

# S3 answers a request to delete with 200, and with a code for each key that it kept.
_STATUS_OF_CODE = {"AccessDenied": 403, "InternalError": 500, "ServiceUnavailable": 503}


class Refusal(NamedTuple):
    status: int
    code: str = ""  # the store's name for the cause, if its reply has one


def code_in(body: str) -> str:
    """The code in an error reply of S3, Google Cloud Storage or Azure."""
    found = _CODE.search(body)
    return found[1] if found else ""


def refusal_in(text: str) -> Refusal | None:
    """The reply that an error of obstore's tells of. None if the server gave none."""
    if request := _REFUSED_REQUEST.search(text):
        # An error in the body of a 200 counts as a 500, as it does for botocore.
        return Refusal(int(request["status"] or 500), code_in(request["body"]))
    if key := _REFUSED_KEY.search(text):
        code = key["code"]
        return Refusal(_STATUS_OF_CODE.get(code, 400), code)
    return None
