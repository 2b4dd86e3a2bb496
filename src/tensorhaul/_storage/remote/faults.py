"""What a failed request means: whether another try may help, and what the user can do.

A server's own text is never passed on, since it may echo credentials.
"""

import contextlib
import errno
import http.client
import re
from collections.abc import Iterator

from tensorhaul._common.text.messages import printable
from tensorhaul._storage.remote.replies import Refusal, refusal_in

TRY_LATER = "try again later"
_PASSING_STATUSES = {408, 425, 429, 500, 502, 503, 504, 509, 520, 521, 522, 523, 524, 529}
# With these, botocore tries again whatever the status.
_PASSING_CODES = {
    "BadDigest",
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "TransactionInProgressException",
}
EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException"}
_UNDECIDED_CODES = {"ConditionalRequestConflict", "OperationAborted"}  # a rival may yet fail
_NO_BUCKET_CODES = {"NoSuchBucket", "ContainerNotFound"}
_UNREADABLE_REPLY = r"ETag Header missing from response|Got invalid \w+ response"
_CHECK_URL = "check that the URL is the file's direct link, or a bucket's region and credentials"
_CREDENTIAL_SERVICES = r"/latest/api/token|/computeMetadata/v1/|/metadata/identity/oauth2/"
_STATUS_CURES = {
    407: "put the proxy's credentials in HTTP_PROXY and HTTPS_PROXY",
    410: "the file was removed for good, so get its new address",
}
# A pattern for obstore's and httpx's words, whether the fault may pass, and what to say of it.
_CAUSES = (
    (
        r"InvalidCertificate|CertVerification|CERTIFICATE_VERIFY",
        False,
        "The server's certificate is not trusted, has expired or is another host's; "
        "have it renewed, or set SSL_CERT_FILE to the certificate of the authority that signed it",
    ),
    (
        r"InvalidMessage|AlertReceived|PeerIncompatible|WRONG_VERSION|RECORD_LAYER|_ALERT_",
        False,
        "The TLS handshake is refused; check the port, and whether it serves http:// or https://",
    ),
    (r"TooManyRedirects", False, f"The server redirects in a loop; {_CHECK_URL}"),
    (
        r"kind: Redirect|BareRedirect",
        False,
        f"The server's redirect leads nowhere; {_CHECK_URL}",
    ),
    (
        r"Temporary failure in name resolution",
        True,
        "The host's name cannot be looked up; check its spelling, and the network",
    ),
    (
        r"dns error|failed to lookup address|gaierror|Name or service not known",
        False,
        "The host's name is unknown; check its spelling, and the network",
    ),
    (
        r"hyper::Error\( Parse\(|illegal status line",
        False,
        "The server's reply is not HTTP; check the port, and whether it needs https://",
    ),
    (
        r"kind: Builder|InvalidUri|InvalidURL|UnsupportedProtocol|LocalProtocolError",
        False,
        "The request is malformed; check the URL, the endpoint and the credentials",
    ),
    (
        r"Connection ?[Rr]efused",
        True,
        f"The connection is refused; check the host and the port, or {TRY_LATER}",
    ),
    (r"Timeout|TimedOut", True, f"The request timed out; {TRY_LATER}"),
    (
        r"HttpError|(Connect|Read|Write|RemoteProtocol|Proxy)Error",
        True,
        f"The connection failed or broke off; {TRY_LATER}",
    ),
)


class PassingError(Exception):
    """Another try may work, after `seconds` if the server said so. `final` is for the user."""

    def __init__(self, final: OSError, seconds: float = 0, status: int = 0) -> None:
        self.final = final
        self.seconds = seconds
        self.status = status  # 0 if no reply came

    def is_told_by_body(self) -> bool:
        """Whether only the reply's body shows that it may pass. obstore retries no such fault."""
        return self.status != 0 and self.status not in _PASSING_STATUSES


class OptionError(ValueError):
    """A mistake in `storage_options`."""


class RangeError(Exception):
    """The server did not send the range that was asked for."""


class ConflictError(OSError):
    """A conditional write found another object than it expected."""


class LacksFeatureError(OSError):
    """The store says that it does not implement what the request asked for."""


class StatusError(Exception):
    """A refusal that a client other than obstore met."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class BrokenError(Exception):
    """Likewise, a connection that failed."""


def of_status(status: int, name: str, who: str = "server", cure: str = _CHECK_URL) -> Exception:
    if status == 404:
        return FileNotFoundError(errno.ENOENT, "The server has no such file (404)", name)
    if status == 401:
        return PermissionError(errno.EACCES, "The server wants valid credentials (401)", name)
    if status == 403:
        return PermissionError(errno.EACCES, "Access is refused, or the link expired (403)", name)
    answer = f"The {who} answered {status} {http.client.responses.get(status, '')}".rstrip()
    if status in _PASSING_STATUSES:
        return PassingError(OSError(errno.EIO, f"{answer}; {TRY_LATER}", name), status=status)
    kind = {409: ConflictError, 412: ConflictError, 501: LacksFeatureError}.get(status, OSError)
    return kind(errno.EIO, f"{answer}; {_STATUS_CURES.get(status, cure)}", name)


def _of_refusal(refusal: Refusal, name: str, ranged: bool) -> Exception:
    """The code decides where we know it, and otherwise the status."""
    status, code = refusal
    if code in _PASSING_CODES:
        cause = f"The server answered {status} {code}; {TRY_LATER}"
        return PassingError(OSError(errno.EIO, cause, name), status=status)
    if code in EXPIRED_CODES:
        cause = f"The credentials have expired ({status} {code}); renew them, or sign in again"
        return PassingError(OSError(errno.EIO, cause, name), status=status)
    if code in _UNDECIDED_CODES:
        cause = f"Another write is under way; {TRY_LATER}"
        return PassingError(OSError(errno.EBUSY, cause, name), status=status)
    if code in _NO_BUCKET_CODES:
        return FileNotFoundError(errno.ENOENT, "There is no such bucket; check its name", name)
    if code == "NotImplemented":  # some stores send it with 400
        return _lacks_feature(f"The server answered {status} NotImplemented", name)
    if ranged and status == 416:
        return RangeError()
    return of_status(status, name)


def _lacks_feature(evidence: str, name: str) -> Exception:
    cure = "a store without conditional writes needs overwriting to be allowed"
    return LacksFeatureError(errno.EIO, f"{evidence}; {cure}", name)


def known_cause(text: str) -> tuple[bool, str] | None:
    """Whether the fault that a client describes may pass, and what to say of it."""
    text = _without_paths(text)
    return next(((passes, say) for words, passes, say in _CAUSES if re.search(words, text)), None)


def malformed(name: str, detail: str) -> OSError:
    cure = "correct it, and percent-encode special characters in a password"
    return OSError(errno.EINVAL, f"The URL is malformed ({detail}); {cure}", name)


@contextlib.contextmanager
def translating(name: str, ranged: bool = False) -> Iterator[None]:
    """Turn obstore's errors into ours. They go by name: a forked child has other classes."""
    try:
        yield
    except StatusError as error:
        raise _of_refusal(error.refusal, name, ranged) from None
    except BrokenError:
        raise _translated("HttpError", set(), name, ranged) from None
    except BaseException as error:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if type(error) is ValueError or "PanicException" in kinds:
            raise malformed(name, _summary(str(error))) from None
        if type(error) is NotImplementedError and "conditional put is disabled" in str(error):
            raise _lacks_feature("The option conditional_put is disabled", name) from None
        if "BaseError" in kinds or (type(error) is FileNotFoundError and not error.filename):
            raise _translated(str(error), kinds, name, ranged) from None
        raise


def _translated(text: str, kinds: set[str], name: str, ranged: bool) -> Exception:
    """Our error for one of obstore's, from its text and the names of its classes."""
    if re.search(_CREDENTIAL_SERVICES, text):
        cause = (
            "No credentials are set, and the machine's metadata service gives none; set them in "
            "the environment, or for a public bucket set AWS_SKIP_SIGNATURE=true or its like"
        )
        return PassingError(OSError(errno.EIO, cause, name))  # that service throttles, too
    refusal = refusal_in(text)
    if kinds & {"AlreadyExistsError", "PreconditionError"}:
        # Some stores answer a condition that fails with 304 or 404.
        refusal = refusal or Refusal(412)
        if refusal.status != 409:
            refusal = Refusal(412, refusal.code)
    if refusal is not None:
        return _of_refusal(refusal, name, ranged)
    if kinds & {"FileNotFoundError", "NotFoundError"}:
        return of_status(404, name)
    if known := known_cause(text):
        passes, cause = known
        error = OSError(errno.EIO, cause, name)
        return PassingError(error) if passes else error
    if re.search(_UNREADABLE_REPLY, text):
        cause = f"The server's reply is incomplete; {TRY_LATER}"
        return PassingError(OSError(errno.EIO, cause, name), status=200)
    if ranged and re.search(r"(?i)range|partial", _without_paths(text)):
        return RangeError()
    cure = "check the URL and its settings, or download the file another way"
    return OSError(errno.EIO, f"The request cannot be served ({_summary(text)}); {cure}", name)


def _without_paths(text: str) -> str:
    """A URL may hold credentials, and a file's name may look like a fault's."""
    return " ".join(word for word in text.split() if "/" not in word)


def _summary(text: str) -> str:
    return printable(_without_paths(text.partition("Debug source")[0])[:300])
