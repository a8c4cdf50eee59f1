"""Which entries of the cache are in use, when each was last used, and for what.

A process lists the entries that it uses in one file, its lease, and locks that for as long as it lives. So it needs
one descriptor however many entries it uses, and the system ends the lease however the process ends.
An entry's last use is the time of its folder.
"""

import atexit
import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from hf_clm.system import disk

FOLDER = "usage"
_SECONDS_BETWEEN_RENEWALS = 3600  # So a run that is killed has used its entries within this time.
_MOST_PURPOSES = 3


class _Lease:
    """It is made and extended under the cache's gate."""

    def __init__(self, cache: Path) -> None:
        self.cache = cache
        self.process = os.getpid()
        self.entries: dict[Path, list[str]] = {}  # With what this process has used each for.
        self.file = cache / FOLDER / f"{uuid.uuid4().hex}.lease"
        self._lock = _lock_on(self.file.with_suffix(".lock"))
        self._lock.acquire()
        self.file.write_text(f"process {self.process} on {socket.gethostname()}\n", encoding="utf-8")
        self._has_ended = threading.Event()
        threading.Thread(target=self._renew_now_and_then, name="hf-clm-lease", daemon=True).start()

    def add(self, entry: Path) -> None:
        with open(self.file, "a", encoding="utf-8") as file:
            file.write(f"{_key(entry)}\n")
        self.entries[entry] = []

    def end(self) -> None:
        self._has_ended.set()
        _mark_as_used(list(self.entries))
        with contextlib.suppress(OSError):
            _remove_lease(self.file)
        self._lock.release()

    def _renew_now_and_then(self) -> None:
        while not self._has_ended.wait(_SECONDS_BETWEEN_RENEWALS):
            _mark_as_used(list(self.entries))


_leases: dict[tuple[int, Path], _Lease] = {}  # By process and cache, since a forked child needs leases of its own.


def hold(cache: Path, entry: Path, used_for: str = "") -> None:
    """Keep `hf-clm cache` from removing the folder `entry` while this process lives. Call it before reading there.

    `used_for` names the data for the listing. Use of a cache that cannot be written or locked goes unrecorded.
    """
    cache, entry = cache.absolute(), entry.absolute()
    with contextlib.suppress(OSError):
        lease = _leases.get((os.getpid(), cache))
        if lease is None or entry not in lease.entries or not lease.file.exists():
            with gate(cache):
                lease = _lease_on(cache)
                lease.add(entry)
        _mark_as_used([entry])
        used_for_here = lease.entries[entry]
        # A mixture's sources may be thousands, and all in one token store.
        if used_for and used_for not in used_for_here and len(used_for_here) < _MOST_PURPOSES:
            used_for_here.append(used_for)
            _add_purpose(cache, entry, used_for)


@atexit.register
def release_all() -> None:
    for lease in _own_leases():
        _end(lease)


@contextlib.contextmanager
def gate(cache: Path) -> Iterator[None]:
    """No process begins to use an entry while another is within this."""
    (cache / FOLDER).mkdir(parents=True, exist_ok=True)
    with _lock_on(cache / FOLDER / "gate"):
        yield


def users(cache: Path) -> dict[Path, str]:
    """One living process, in words, for each entry that is in use. Only within the gate does the answer stay true."""
    return {cache / key: user for user, keys in _living_leases(cache) for key in keys}


def user_of(cache: Path, entry: Path) -> str | None:
    """Call it within the gate, since it also removes the leases of processes that were killed."""
    return next((user for user, keys in _living_leases(cache, remove_dead=True) if _key(entry) in keys), None)


def _living_leases(cache: Path, remove_dead: bool = False) -> list[tuple[str, list[str]]]:
    """Each one's process, and the keys of its entries."""
    leases = []
    for file in sorted((cache / FOLDER).glob("*.lease")):
        with contextlib.suppress(FileNotFoundError):  # Its process has just ended.
            if is_locked(file.with_suffix(".lock")):
                user, _, keys = file.read_text(encoding="utf-8").partition("\n")
                leases.append((user, keys.splitlines()))
            elif remove_dead:
                _remove_lease(file)
    return leases


def is_locked(file: Path) -> bool:
    """A lock that cannot be tried, as another user's may be, counts as taken."""
    try:
        with _lock_on(file).acquire(blocking=False):
            return False
    except OSError:
        return True


def purposes(cache: Path, entry: Path) -> list[str]:
    """Some of the data that the entry was used for, the newest first."""
    try:
        return [str(purpose) for purpose in disk.read_json(_purposes_file(cache, entry))]
    except (OSError, ValueError, TypeError):
        return []


def forget(cache: Path, entry: Path) -> None:
    _purposes_file(cache, entry).unlink(missing_ok=True)


def _lease_on(cache: Path) -> _Lease:
    for lease in _own_leases():
        if not lease.file.exists():  # Its cache has been deleted.
            _end(lease)
    key = (os.getpid(), cache)
    if key not in _leases:
        _leases[key] = _Lease(cache)
    return _leases[key]


def _own_leases() -> list[_Lease]:
    return [lease for lease in list(_leases.values()) if lease.process == os.getpid()]


def _end(lease: _Lease) -> None:
    _leases.pop((lease.process, lease.cache), None)
    lease.end()


def _remove_lease(file: Path) -> None:
    file.unlink(missing_ok=True)
    file.with_suffix(".lock").unlink(missing_ok=True)


def _lock_on(file: Path) -> filelock.BaseFileLock:
    # The soft fallback takes a file's existence for the lock, so a killed process would hold it for ever.
    return filelock.FileLock(file, thread_local=False, fallback_to_soft=False)


def _mark_as_used(entries: list[Path]) -> None:
    for entry in entries:
        with contextlib.suppress(OSError):  # It may be yet to be made, which marks it too.
            os.utime(entry)


def _add_purpose(cache: Path, entry: Path, purpose: str) -> None:
    known = purposes(cache, entry)
    if purpose not in known:
        disk.write_json(_purposes_file(cache, entry), [purpose, *known][:_MOST_PURPOSES])


def _purposes_file(cache: Path, entry: Path) -> Path:
    return cache / FOLDER / f"{entry.parent.name}-{entry.name}.json"


def _key(entry: Path) -> str:
    """Its path within the cache, which another node may have mounted elsewhere."""
    return f"{entry.parent.name}/{entry.name}"
