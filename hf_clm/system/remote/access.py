"""What the settings say about URLs, and what is known of a file at one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hf_clm.system import disk


@dataclass(frozen=True)
class Access:
    """Each remote file carries this, so that a spawned worker reads it as its parent would."""

    cache: Path | None = None  # hf-clm's cache folder. Without one, nothing is kept.
    cache_bytes: int = 0  # the bound of the remote cache
    token: str | bool | None = field(default=None, repr=False)  # for the hub
    commits: Mapping[str, str] = field(default_factory=dict)  # those that a run keeps to, by `HubPlace.key`
    hold: Callable[[Path, Path], None] | None = None  # marks an entry of the cache as in use


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """One version of a file, as a listing gave it."""

    url: str  # as the user would write it
    size: int
    version: str  # S3's ETag, GCS's generation or the hub's blob id
    checksum: str  # the same for a copy of the file, as far as the service tells
    location: str  # what the client reads, which on the hub names a commit
    access: Access

    @property
    def stamp(self) -> str:
        """It changes whenever the content does."""
        return f"{disk.digest_of(self.url)}:{self.size}:{self.version}"
