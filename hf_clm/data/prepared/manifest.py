"""The manifest, which says what a prepared corpus holds. It is written last, and its keys are a stored format."""

import json
import re
from collections.abc import Iterable
from typing import Literal, TypeAlias, TypedDict, cast

from hf_clm.data.prepared import checked_json, damage
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import FORMAT_VERSION, MANIFEST
from hf_clm.data.store.tally import StoredTally
from hf_clm.system.types import JsonObject

Role: TypeAlias = Literal["train", "evaluation"]
_PLAIN_NAME = re.compile(r"\w[\w.+ -]*")  # It cannot lead out of a folder.


class Facts(TypedDict):
    """All that decided a source's tokens."""

    kind: str
    is_new_shape: bool
    holds_chats: bool
    trained_on: str | None
    id_type: str
    end_of_text: int | None  # For rows of ids it is None if the model had none, and the rows then got none.
    tokenizer: str | None  # The fingerprint in a run's identity. None for rows of ids.
    tokenizer_traits: dict[str, str] | None  # A digest of each part, which saving it again does not change.
    options: JsonObject  # By their names, as they applied to this source.
    settings: JsonObject  # The options for all sources, where they were given.


class Counts(TypedDict):
    documents: int
    tokens: int
    digest: str


class StoredFile(TypedDict):
    bytes: int
    digest: str


class StoredSource(TypedDict):
    folder: str  # Within sources/.
    role: Role
    name: str
    label: str
    weight: float | None
    inputs: int
    left_out: dict[str, str]
    notes: list[str]
    facts: Facts
    tally: StoredTally
    has_labels: bool
    unit_bytes: int
    counts: Counts
    given_counts: Counts | None  # For rows of ids that got an end-of-text token: the documents without it.
    files: dict[str, StoredFile]


class Manifest(TypedDict):
    format_version: int
    units: int
    tokenizer: dict[str, StoredFile] | None  # Its files.
    sources: list[StoredSource]


def write(folder: CorpusFolder, manifest: Manifest) -> None:
    stored = checked_json.with_checksum(manifest)
    folder.write_bytes(MANIFEST, (json.dumps(stored, indent=1, sort_keys=True) + "\n").encode())


def read(folder: CorpusFolder) -> Manifest:
    label = folder.label_of(MANIFEST)
    with damage.reading(label):
        return parse(folder.read_bytes(MANIFEST), label)


def parse(content: bytes, label: str) -> Manifest:
    manifest = cast(Manifest, checked_json.parse(content, label, FORMAT_VERSION))
    _check_names([source["folder"] for source in manifest["sources"]], label)
    _check_names([part for name in manifest["tokenizer"] or {} for part in name.split("/")], label)
    return manifest


def _check_names(names: Iterable[str], label: str) -> None:
    for name in names:
        if not _PLAIN_NAME.fullmatch(name):
            raise damage.damaged(label, f"{name!r} is not a name within the corpus")
