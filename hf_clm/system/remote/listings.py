"""What lies at URLs. Each is asked once in a job, so that the job sees one state of its data."""

import contextlib
import dataclasses
import glob
import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from hf_clm.system.remote import addresses, clients, failures
from hf_clm.system.remote.access import Access, RemoteFile
from hf_clm.system.types import JsonObject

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

    def names_in(self, folder: str, prefix: str = "") -> list[str]:
        self._list(folder, prefix)
        return sorted(name for name in self.folders.get(folder, ()) if name.startswith(prefix))

    def look_ahead(self, urls: Iterable[str]) -> None:
        """Learn about many URLs, such as a mixture's, in few requests and not one after another."""
        spelled_out = [url.rstrip("/") for url in urls if not glob.has_magic(url)]
        names_by_folder = defaultdict(list)
        for url in spelled_out:
            folder, _, name = url.rpartition("/")
            names_by_folder[folder].append(name)
        for folder, names in names_by_folder.items():
            if len(names) >= _SIBLINGS_WORTH_A_LISTING and "://" in folder:
                with contextlib.suppress(failures.Refused):  # An account may be allowed to read, and not to list.
                    self._list(folder, os.path.commonprefix(names))  # noqa: RUF071
        if spelled_out:
            self._learn(spelled_out[0])  # Whatever fails for all does so here, where Ctrl-C ends the waiting.
        with ThreadPoolExecutor(_CONCURRENT_LISTINGS) as pool:
            list(pool.map(self._learn, spelled_out))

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
        if self.is_folder(url):
            self._list(url, prefix="")

    def _ask(self, url: str) -> None:
        if url in self.files or url in self.folders or url in self.asked or self._is_listed(url):
            return
        with contextlib.suppress(FileNotFoundError):
            self._add(url, self._details_of(url))
        if url in self.files and self.files[url].size == 0:  # Some tools mark a folder so.
            self._list(url, prefix="")
        self.asked.add(url)

    def _details_of(self, url: str) -> JsonObject:
        location = self._location(url)
        return failures.retrying(url, lambda: clients.client_for(url, self.access.token).info(location))

    def _list(self, folder: str, prefix: str) -> None:
        """One request for each 1,000 files, however many folders they lie in."""
        if addresses.service_of(folder) is addresses.HUB:
            prefix = ""  # It lists only whole folders.
        if self._is_listed(f"{folder}/{prefix}"):
            return
        with contextlib.suppress(FileNotFoundError):
            location = self._location(folder)
            options = {"prefix": prefix} if prefix else {}
            found = failures.retrying(
                folder, lambda: clients.client_for(folder, self.access.token).find(location, detail=True, **options)
            )
            for name, details in found.items():
                if name.startswith(f"{location}/"):
                    self._add(folder + name.removeprefix(location), details)
        self.listed.setdefault(folder, set()).add(prefix)

    def _is_listed(self, url: str) -> bool:
        while url.count("/") > 2:
            url, _, name = url.rpartition("/")
            has_content = url in self.files and self.files[url].size > 0
            if has_content or name.startswith(tuple(self.listed.get(url, ()))):
                return True
        return False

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
            self.folders.setdefault(url, set()).add(name)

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
