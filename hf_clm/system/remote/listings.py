"""What lies at URLs. Each is asked once in a job, so that the job sees one state of its data."""

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hf_clm.system.remote import addresses, clients, failures
from hf_clm.system.remote.access import Access, RemoteFile
from hf_clm.system.types import JsonObject

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_WILDCARD = re.compile(r"[*?[]")
_SIBLINGS_WORTH_A_LISTING = 8
_CONCURRENT_LISTINGS = 16


@dataclass
class Demand:
    """How much of the remote files a job reads at random. Its readers share one of these, to which later ones add."""

    size: int = 0


@dataclass
class Listings:
    """Its URLs have no slash at their end."""

    access: Access = field(default_factory=Access)
    files: dict[str, RemoteFile] = field(default_factory=dict)
    folders: dict[str, set[str]] = field(default_factory=dict)  # the names that are known in each
    asked: set[str] = field(default_factory=set)  # the URLs of which we know whether they are a file or a folder
    opened: set[str] = field(default_factory=set)  # the folders whose own entries are all known
    # For each folder, the prefixes of the names below which every file is known.
    listed: dict[str, set[str]] = field(default_factory=dict)
    commits: dict[str, str] = field(default_factory=dict)  # by `HubPlace.key`
    demand: Demand = field(default_factory=Demand)
    in_demand: set[str] = field(default_factory=set)

    def file(self, url: str) -> RemoteFile | None:
        self._ask(url)
        return None if url in self.folders else self.files.get(url)

    def is_folder(self, url: str) -> bool:
        self._ask(url)
        return url in self.folders

    def names_for(self, folder: str, pattern: str) -> list[str]:
        """The names in a folder, or at least all that the start of a glob within it may match."""
        prefix = _WILDCARD.split(pattern)[0]
        is_meant_for_files = "/" not in pattern and not pattern.endswith("*")
        if is_meant_for_files and not prefix:  # As *.jsonl is, for which a whole bucket must not be listed.
            self._open(folder)
        else:
            self._list(folder, prefix)
        return sorted(name for name in self.folders.get(folder, ()) if name.startswith(prefix))

    def look_ahead(self, given: Iterable[str]) -> None:
        """Learn about many URLs, such as a mixture's, in few requests and not one after another."""
        urls = list(dict.fromkeys(url.rstrip("/") for url in given))
        siblings = Counter(url.rpartition("/")[0] for url in urls if url.count("/") > 2 and not _WILDCARD.search(url))
        for folder, count in siblings.items():
            if count >= _SIBLINGS_WORTH_A_LISTING:
                with contextlib.suppress(failures.Refused):  # An account may be allowed to read, and not to list.
                    self._open(folder)
        if urls:
            self._learn(urls[0])  # Whatever fails for all does so here, where Ctrl-C ends the waiting.
        with ThreadPoolExecutor(_CONCURRENT_LISTINGS) as pool:
            list(pool.map(self._learn, urls))

    def add_demand(self, files: Iterable[RemoteFile]) -> Demand:
        for file in files:
            if file.url not in self.in_demand:
                self.in_demand.add(file.url)
                self.demand.size += file.size
        return self.demand

    def with_access(self, access: Access) -> "Listings":
        files = {url: dataclasses.replace(file, access=access) for url, file in self.files.items()}
        return dataclasses.replace(self, access=access, files=files)

    def _learn(self, url: str) -> None:
        if wildcard := _WILDCARD.search(url):
            folder = url[: wildcard.start()].rpartition("/")[0]
            self.names_for(folder, pattern=url.removeprefix(f"{folder}/"))
        elif self.is_folder(url):
            self._list(url, prefix="")

    def _ask(self, url: str) -> None:
        if url in self.folders or url in self.asked or self._is_listed(url):
            return
        if url not in self.files and url.rpartition("/")[0] not in self.opened:
            with contextlib.suppress(FileNotFoundError):
                location = self._location(url)
                self._add(url, failures.retrying(url, lambda: self._client(url).info(location)))
                if url in self.files and self.files[url].size == 0:  # Some tools mark a folder so.
                    self._list(url, prefix="")
            self.asked.add(url)

    def _open(self, folder: str) -> None:
        """List what lies directly in a folder."""
        if folder in self.opened or self._is_listed(f"{folder}/"):
            return
        with contextlib.suppress(FileNotFoundError):
            location = self._location(folder)
            found = failures.retrying(folder, lambda: self._client(folder).ls(location, detail=True))
            self._add_all(folder, location, found)
        self.opened.add(folder)

    def _list(self, folder: str, prefix: str) -> None:
        """List all below the names that have a prefix: one request for each 1,000 files, in however many folders."""
        if addresses.service_of(folder) is addresses.HUB:
            prefix = ""  # It lists only whole folders.
        if self._is_listed(f"{folder}/{prefix}"):
            return
        with contextlib.suppress(FileNotFoundError):
            location = self._location(folder)
            options = {"prefix": prefix} if prefix else {}
            found = failures.retrying(folder, lambda: self._client(folder).find(location, detail=True, **options))
            self._add_all(folder, location, found.values())
        self.listed.setdefault(folder, set()).add(prefix)

    def _is_listed(self, url: str) -> bool:
        while url.count("/") > 2:
            url, _, name = url.rpartition("/")
            is_file = url in self.files and self.files[url].size > 0 and url not in self.folders
            if is_file or name.startswith(tuple(self.listed.get(url, ()))):
                return True
        return False

    def _add_all(self, folder: str, location: str, found: Iterable[JsonObject]) -> None:
        for details in found:
            if details["name"].startswith(f"{location}/"):
                self._add(folder + details["name"].removeprefix(location), details)

    def _add(self, url: str, details: JsonObject) -> None:
        if details["type"] == "directory" or url.endswith("/"):  # Consoles mark a folder with an empty object.
            url = url.rstrip("/")
            self.folders.setdefault(url, set())
        elif url not in self.files:
            self.files[url] = RemoteFile(
                url,
                size=details["size"],
                version=clients.version_in(details),
                checksum=clients.checksum_in(details),
                location=details["name"],
                access=self.access,
            )
        while url.count("/") > 2:
            url, _, name = url.rpartition("/")
            names = self.folders.setdefault(url, set())
            if name:  # A key may have two slashes in a row.
                names.add(name)

    def _client(self, url: str) -> "AbstractFileSystem":
        return clients.client_for(url, self.access.token)

    def _location(self, url: str) -> str:
        if not addresses.is_on_a_server(url):
            raise FileNotFoundError(url)
        place = addresses.hub_place(url)
        if place is None:
            return url.partition("://")[2]
        if place.key not in self.commits:
            commit = self.access.commits.get(place.key) or clients.newest_commit(url, place, self.access.token)
            self.commits.setdefault(place.key, commit)
        return place.at(self.commits[place.key])


_current = Listings()


def current() -> Listings:
    return _current


def replace(listings: Listings) -> None:
    global _current
    _current = listings
