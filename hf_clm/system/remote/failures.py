"""Which failures of a request pass and are retried, and how the others are told without any secret."""

import errno
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from hf_clm.errors import RunError, UserError, first_line
from hf_clm.system import console
from hf_clm.system.remote.addresses import service_of, without_credentials

Result = TypeVar("Result")

PATIENCE_SECONDS = 600.0
FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 10.0
_SECONDS_BETWEEN_WARNINGS = 600.0

_REFUSED_STATUSES = (401, 403)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# The clients' error classes are known by name, since only one client may be installed.
_CREDENTIAL_ERRORS = re.compile(r"Credential|ProfileNotFound|SSO|TokenRetrieval|RefreshError|GatedRepo")
_CONNECTION_ERRORS = re.compile(
    r"Connection|Timeout|Transport|Proxy|Payload|Incomplete|Disconnected|HTTPClientError|ResponseParser|ClientOSError"
)
_LASTING_ERRORS = re.compile(r"Certificate|OfflineMode")
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
_SHORTEST_SECRET = 8

_last_warning: dict[str, float] = {}  # by bucket


class Refused(UserError):
    """The server or the client has refused a request, and would do so again."""


class Unreachable(RunError):
    """The server has stayed away for longer than we wait."""


class Changed(RunError):
    """A file is no longer the one that was listed."""


class CutShort(ConnectionError):
    """An answer has fewer bytes than were asked for."""


def retrying(url: str, request: Callable[[], Result], patience: float | None = None) -> Result:
    """Repeat `request` while it fails in a way that passes, for `patience` seconds. With 0 it is made once.

    What is not there raises FileNotFoundError. No error has the client's own as its cause, which may hold secrets.
    """
    patience = PATIENCE_SECONDS if patience is None else patience
    deadline = time.monotonic() + patience
    wait = FIRST_WAIT_SECONDS
    while True:
        try:
            return request()
        except (UserError, RunError):
            raise
        except Exception as error:
            failure = _lasting_failure(url, error)
            cause = without_secrets(error)
        if failure:
            raise failure
        if time.monotonic() + wait > deadline:
            waited = f" for {console.duration(patience)}" if patience else ""
            raise Unreachable(f"{url} has not answered{waited} ({cause}). Check the connection, and start again.")
        _warn_once(url, cause, patience)
        time.sleep(wait * random.SystemRandom().uniform(0.5, 1))  # The run's own random state must not move.
        wait = min(2 * wait, _LONGEST_WAIT_SECONDS)


def without_secrets(error: BaseException) -> str:
    """The error's first line. A server may quote a key, and a client the signed URL that it was sent on to."""
    text = without_credentials(str(error))
    for name in _SECRET_VARIABLES:
        secret = os.environ.get(name, "")
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "…")
    return first_line(Exception(text)) if text.strip() else type(error).__name__


def statuses_of(error: BaseException) -> set[int]:
    """The HTTP statuses behind an error, which each client keeps in a place of its own."""
    statuses = []
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            statuses.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        statuses += [getattr(response, "status_code", None), getattr(link, "code", None)]
    return {status for status in statuses if isinstance(status, int)}


def _lasting_failure(url: str, error: Exception) -> Exception | None:
    """None for a failure that may pass."""
    classes = " ".join(kind.__name__ for link in _chain(error) for kind in type(link).__mro__)
    statuses = statuses_of(error)
    cause = without_secrets(error)
    if isinstance(error, FileNotFoundError) or 404 in statuses:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    is_refused = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
    if is_refused or statuses.intersection(_REFUSED_STATUSES) or _CREDENTIAL_ERRORS.search(classes):
        return Refused(f"{url}: no access ({cause}). {service_of(url).credentials_advice}")
    may_pass = statuses.intersection(_PASSING_STATUSES) or _CONNECTION_ERRORS.search(classes)
    if may_pass and not _LASTING_ERRORS.search(classes):
        return None
    return Refused(f"{url}: {cause}. Check the URL and the client's settings.")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _warn_once(url: str, cause: str, patience: float) -> None:
    bucket = "/".join(url.split("/")[:3])
    now = time.monotonic()
    if bucket not in _last_warning or now - _last_warning[bucket] > _SECONDS_BETWEEN_WARNINGS:
        _last_warning[bucket] = now
        console.warn(f"a request for {url} failed ({cause}). Trying again for up to {console.duration(patience)}.")
