"""The two things that a corpus is made of. The token store, a prepared corpus and token files each have both."""

from typing import Protocol

import numpy as np
import xxhash

from hf_clm.data.store.array_builder import chunks
from hf_clm.data.store.documents import Tokens


class TokenReader(Protocol):
    """Tokens laid end to end. Pickling a reader must copy none of them, and two threads may read at once."""

    @property
    def has_labels(self) -> bool:
        """Without any, every token is its own label."""

    @property
    def verified(self) -> bool:
        """Whether reading never waits, to verify or to fetch. Otherwise a thread reads a step ahead."""

    def read(self, start: int, end: int) -> Tokens:
        """At least one token. The result may be a read-only view. Damage is a `RunError` that names the file."""

    def notice_changes(self) -> None:
        """Raise if a file has been damaged since it was verified. It is called before each batch."""

    def fetch_ahead(self, starts: np.ndarray, ends: np.ndarray) -> None:
        """A hint that these stretches will soon be read. It does not wait."""


class DocumentIndex(Protocol):
    """Where the documents lie among the tokens. Only `bounds` and `checksums` may take long, when first used."""

    @property
    def documents(self) -> int: ...

    @property
    def tokens(self) -> int: ...

    @property
    def digest(self) -> str:
        """It enters a run's identity and names the corpus's arrays. With checksums, it is `digest_of_documents`."""

    @property
    def bounds(self) -> np.ndarray:
        """Where each document starts, and then where the last one ends, as int64."""

    @property
    def checksums(self) -> np.ndarray | None:
        """One uint32 for each document, as in `Documents`. None where they would take reading all the tokens."""


def digest_of_documents(bounds: np.ndarray, checksums: np.ndarray) -> str:
    """The same for the same documents, wherever and in whatever format they are stored. Stored runs depend on it."""
    digest = xxhash.xxh3_64()
    for array in (bounds, checksums):
        for start, end in chunks(len(array)):
            digest.update(array[start:end].tobytes())
    return digest.hexdigest()
