"""The names of a prepared corpus's files, and how arrays lie in them. All of it is a stored format."""

from dataclasses import dataclass

import numpy as np
import xxhash

from hf_clm.data.reading.corpus_files import LEDGER, MANIFEST, PARTIAL, PLAN, SOURCES, TOKENIZER, UNITS

__all__ = ["LEDGER", "MANIFEST", "PARTIAL", "PLAN", "SOURCES", "TOKENIZER", "UNITS"]

FORMAT_VERSION = 1
NAMES = (MANIFEST, LEDGER, TOKENIZER, UNITS, SOURCES, PARTIAL)  # All that this package writes at the folder's top.

# In each source's folder.
UNIT_TABLE = "units.bin"
PAGES = "pages.bin"
STRETCHES = "stretches.bin"
FILES = "files.json"
BOUNDS = "bounds.bin"
CHECKSUMS = "checksums.bin"
# Only for rows of ids: the documents as the rows gave them, without the end-of-text token that packing adds.
GIVEN_BOUNDS = "given-bounds.bin"
GIVEN_CHECKSUMS = "given-checksums.bin"
GIVEN_STARTS = "given-starts.bin"

PAGE_BYTES = 1 << 14  # Each read verifies its pages, so they are not much longer than a sample.
CHECKSUM_TYPE = np.dtype("<u4")
POSITION_TYPE = np.dtype("<i8")
LABEL_TYPE = np.dtype("<i4")
ID_TYPES: dict[str, np.dtype] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
# A document is one entry of a unit, or several if it is very long.
ENTRY_TYPE = np.dtype([("length", "<u4"), ("checksum", "<u4"), ("number", "<u4"), ("flags", "<u4")])
CONTINUES = 1  # The document goes on in the next entry.
IS_LINE = 2  # The number counts lines, and not rows.
END_ADDED = 4  # The row of ids lacked its last token.
ONLY_WITH_END = 8  # Without that token, the row has nothing to predict.
UNIT_TYPE = np.dtype([("number", "<i8"), ("tokens", "<i8"), ("entries", "<i8"), ("has_labels", "<i8")])
STRETCH_TYPE = np.dtype([("input", "<i8"), ("entries", "<i8"), ("tokens", "<i8"), ("number_offset", "<i8")])

_UNITS_IN_A_FOLDER = 1000  # The hub takes at most 10,000 files in one.
_ALIGNMENT = 8


def unit_name(number: int) -> str:
    return f"{UNITS}/{number // _UNITS_IN_A_FOLDER:03}/{number:06}.unit"


def page_checksum(page: bytes | memoryview | np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(page) & 0xFFFFFFFF  # type: ignore[arg-type]


def digest_of_bytes(content: bytes | memoryview) -> str:
    """The same as `disk.file_digest` gives for a file."""
    return xxhash.xxh3_128_hexdigest(content)


@dataclass(frozen=True)
class UnitShape:
    """Where the arrays of a unit's body begin, in bytes. The ids come first."""

    tokens: int
    entries: int
    id_bytes: int
    has_labels: bool
    has_given: bool  # Whether the entries are followed by their checksums as the rows gave them.

    @property
    def labels_at(self) -> int:
        return _aligned(self.tokens * self.id_bytes)

    @property
    def entries_at(self) -> int:
        label_bytes = self.tokens * LABEL_TYPE.itemsize if self.has_labels else 0
        return _aligned(self.labels_at + label_bytes)

    @property
    def given_at(self) -> int:
        return self.entries_at + self.entries * ENTRY_TYPE.itemsize

    @property
    def body_bytes(self) -> int:
        return self.given_at + (self.entries * CHECKSUM_TYPE.itemsize if self.has_given else 0)

    @property
    def pages(self) -> int:
        return -(-self.body_bytes // PAGE_BYTES)


def _aligned(position: int) -> int:
    return position + -position % _ALIGNMENT
