"""What lies at URLs. Each is asked once in a job, so that the job sees one state of its data."""

import contextlib
from dataclasses import dataclass, field

from hf_clm.system.remote import clients, failures
from hf_clm.system.remote.access import Access, RemoteFile
from hf_clm.system.types import JsonObject


@dataclass
class Listings:
    """Its URLs have no slash at their end."""

    access: Access = field(default_factory=Access)
    files: dict[str, RemoteFile] = field(default_factory=dict)
    folders: dict[str, set[str]] = field(default_factory=dict)  # the names that are known in each
    asked: set[str] = field(default_factory=set)  # the URLs of which we know whether they are a file or a folder
    listed: set[str] = field(default_factory=set)  # the folders below which every file is known

    def file(self, url: str) -> RemoteFile | None:
        self._ask(url)
        return self.files.get(url)

    def is_folder(self, url: str) -> bool:
        self._ask(url)
        return url in self.folders

    def names_in(self, folder: str) -> list[str]:
        self.list_below(folder)
        return sorted(self.folders.get(folder, ()))

    def list_below(self, folder: str) -> None:
        """One request for each 1,000 files, however many folders they lie in."""
        if self._is_listed(folder):
            return
        with contextlib.suppress(FileNotFoundError):
            location = self._location(folder)
            found = failures.retrying(folder, lambda: self._client(folder).find(location, detail=True))
            for name, details in found.items():
                if name == location or name.startswith(f"{location}/"):
                    self._add(folder + name.removeprefix(location), details)
        self.listed.add(folder)

    def _ask(self, url: str) -> None:
        if url in self.files or url in self.folders or url in self.asked or self._is_listed(url):
            return
        with contextlib.suppress(FileNotFoundError):
            location = self._location(url)
            self._add(url, failures.retrying(url, lambda: self._client(url).info(location)))
        self.asked.add(url)

    def _is_listed(self, url: str) -> bool:
        while "://" in url:
            if url in self.listed:
                return True
            url = url.rpartition("/")[0]
        return False

    def _add(self, url: str, details: JsonObject) -> None:
        if details["type"] == "directory" or url.endswith("/"):  # Consoles mark a folder with an empty object.
            url = url.rstrip("/")
            self.folders.setdefault(url, set())
        elif url not in self.files:
            version = clients.version_in(details)
            self.files[url] = RemoteFile(url, details["size"], version, location=details["name"], access=self.access)
        while url.count("/") > 2:
            url, _, name = url.rpartition("/")
            self.folders.setdefault(url, set()).add(name)

    def _client(self, url: str) -> "clients.AbstractFileSystem":
        return clients.client_for(url, self.access.token)

    def _location(self, url: str) -> str:
        return url.partition("://")[2]


_current = Listings()


def current() -> Listings:
    return _current


def replace(listings: Listings) -> None:
    global _current
    _current = listings
