"""The last step of preparing, which makes a corpus of its units. It reads no tokens."""

import dataclasses
import json
import re
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_clm.data.prepared import layout
from hf_clm.data.prepared import manifest as manifests
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.index_writer import IndexWriter, StagedFiles
from hf_clm.data.prepared.manifest import Facts, Manifest, Role, StoredFile, StoredSource
from hf_clm.data.prepared.units import UnitIndex, read_index
from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.reading.rows import IDS
from hf_clm.data.store.tally import Tally
from hf_clm.system import disk
from hf_clm.system.types import JsonObject

_UNITS_READ_AT_ONCE = 8
_KEYS_OF_LOADING = ("is_local", "local_files_only", "name_or_path", "cache_dir", "token", "revision")
_LONGEST_FOLDER_NAME = 60  # In characters, of up to 4 bytes each.


class Stretch(NamedTuple):
    """Consecutive entries of a unit that came from one input."""

    input: int
    entries: int
    tokens: int
    number_offset: int  # What to add to its entries' row numbers.


@dataclass
class SourceToFinish:
    role: Role
    name: str
    label: str
    weight: float | None
    left_out: dict[str, str]
    notes: list[str]
    facts: Facts
    tally: Tally
    inputs: Sequence[RowNames]
    units: Sequence[tuple[int, Sequence[Stretch]]]  # Each with its number, in order.


def is_finished(folder: CorpusFolder) -> bool:
    return folder.exists(layout.MANIFEST)


def finish(
    folder: CorpusFolder,
    sources: Sequence[SourceToFinish],
    tokenizer: PreTrainedTokenizerBase | None,
    scratch: Path | None = None,
) -> Manifest:
    """Several workers may call it at once, since all write the same bytes."""
    try:
        manifest = _write_all(folder, sources, tokenizer, scratch)
    except FileNotFoundError:
        if not is_finished(folder):
            raise
        manifest = manifests.read(folder)  # Another worker was faster, and has removed what this one had staged.
    folder.remove_tree(layout.PARTIAL)
    return manifest


def _write_all(
    folder: CorpusFolder,
    sources: Sequence[SourceToFinish],
    tokenizer: PreTrainedTokenizerBase | None,
    scratch: Path | None,
) -> Manifest:
    manifest = Manifest(
        format_version=layout.FORMAT_VERSION,
        units=sum(len(source.units) for source in sources),
        tokenizer=None if tokenizer is None else _write_tokenizer(folder, tokenizer, scratch),
        sources=[
            _write_source(folder, source, name, scratch)
            for source, name in zip(sources, _folder_names(sources), strict=True)
        ],
    )
    folder.write_bytes(layout.LEDGER, (disk.to_json(_ledger(sources), indent=2) + "\n").encode())
    manifests.write(folder, manifest)
    return manifest


def _write_tokenizer(
    folder: CorpusFolder, tokenizer: PreTrainedTokenizerBase, scratch: Path | None
) -> dict[str, StoredFile]:
    with tempfile.TemporaryDirectory() as saved, StagedFiles(folder, layout.TOKENIZER, scratch) as files:
        tokenizer.save_pretrained(saved)
        _remove_how_it_was_loaded(Path(saved, "tokenizer_config.json"))
        for path in Path(saved).rglob("*"):
            if path.is_file():
                files.append(path.relative_to(saved).as_posix(), path.read_bytes())
        return files.publish()


def _remove_how_it_was_loaded(config_file: Path) -> None:
    """That may differ between the workers, and any of them may be the one that finishes."""
    config = {key: value for key, value in disk.read_json(config_file).items() if key not in _KEYS_OF_LOADING}
    config_file.write_text(json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


def _write_source(folder: CorpusFolder, source: SourceToFinish, name: str, scratch: Path | None) -> StoredSource:
    has_given = source.facts["kind"] == IDS and source.facts["end_of_text"] is not None
    with StagedFiles(folder, f"{layout.SOURCES}/{name}", scratch) as files:
        index = IndexWriter(files, has_given=has_given)
        files.append(layout.STRETCHES, b"")
        units = _unit_indexes(folder, [number for number, _ in source.units])
        for (number, stretches), unit in zip(source.units, units, strict=True):
            table = np.array([tuple(stretch) for stretch in stretches], layout.STRETCH_TYPE)
            assert table["entries"].sum() == unit.shape.entries and table["tokens"].sum() == unit.shape.tokens
            files.append(layout.STRETCHES, table.tobytes())
            index.add(number, unit)
        files.append(layout.FILES, json.dumps([dataclasses.asdict(names) for names in source.inputs]).encode())
        counts, given_counts = index.counts(), index.given_counts()
        return StoredSource(
            folder=name,
            role=source.role,
            name=source.name,
            label=source.label,
            weight=source.weight,
            inputs=len(source.inputs),
            left_out=source.left_out,
            notes=source.notes,
            facts=source.facts,
            tally=source.tally.to_json(),
            has_labels=index.has_labels,
            unit_bytes=index.body_bytes,
            counts=counts,
            given_counts=given_counts,
            files=files.publish(),
        )


def _unit_indexes(folder: CorpusFolder, numbers: Sequence[int]) -> Iterator[UnitIndex]:
    """A few are read ahead, since a shared folder or a URL answers slowly."""
    ahead: deque[Future[UnitIndex]] = deque()
    with ThreadPoolExecutor(_UNITS_READ_AT_ONCE) as pool:
        for number in numbers:
            ahead.append(pool.submit(read_index, folder, number))
            if len(ahead) == _UNITS_READ_AT_ONCE:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _folder_names(sources: Sequence[SourceToFinish]) -> list[str]:
    """They differ even on a file system that ignores case."""
    names = []
    taken = set()
    for number, source in enumerate(sources, start=1):
        name = re.sub(r"[^\w.-]+", "_", source.name)[-_LONGEST_FOLDER_NAME:].strip("_.-")
        if source.role == "evaluation":
            name = f"validation-{name}" if name else "validation"
        name = name or "train"
        while name.casefold() in taken:
            name = f"{name}_{number}"
        names.append(name)
        taken.add(name.casefold())
    return names


def _ledger(sources: Sequence[SourceToFinish]) -> JsonObject:
    """It has those keys of a run's ledger that do not depend on how samples are cut."""
    ledger: JsonObject = {"format_version": layout.FORMAT_VERSION}
    for role, key in (("train", "train"), ("evaluation", "eval")):
        total = Tally()
        entries = []
        for source in sources:
            if source.role == role:
                total.add(source.tally)
                entries.append(_ledger_entry(source))
        ledger[key] = {**_counts(total), "sources": entries}
    return ledger


def _ledger_entry(source: SourceToFinish) -> JsonObject:
    return {
        "name": source.name,
        "path": source.label,
        "column": source.facts["kind"],
        "files": len(source.inputs),
        "left_out": dict(sorted(source.left_out.items())),
        **_counts(source.tally),
    }


def _counts(tally: Tally) -> JsonObject:
    return {
        "documents": tally.documents,
        "tokens": tally.tokens,
        "skipped": tally.skipped.total(),
        "skipped_by_reason": dict(sorted(tally.skipped.items())),
        "first_bad_rows": tally.first_bad,
    }
