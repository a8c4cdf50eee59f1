"""A prepared corpus of any size that takes little disk. Its tokens are all 0, in sparse files."""

import json
from pathlib import Path

import numpy as np
import xxhash

from hf_clm.data.prepared import layout, manifest, units
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import PAGE_BYTES, UnitShape
from hf_clm.data.prepared.manifest import Counts, Facts, Manifest, StoredFile, StoredSource
from hf_clm.data.store.tally import Tally
from hf_clm.system import disk

_READ_BYTES = 1 << 20


def write_prepared(
    folder: Path, documents: int, *, mean_length: int, end_of_text: int, unit_documents: int = 62_500
) -> None:
    """Its rows count as ids that end with `end_of_text`. It takes 8 bytes a document, and 1/1,000 of a byte a token.

    The units' lists of documents are zeros too, so `hf-clm inspect` cannot name its rows.
    """
    source = folder / layout.SOURCES / "train"
    source.mkdir(parents=True)
    draw = np.random.default_rng(0)
    table = []
    tokens = 0
    with open(source / layout.BOUNDS, "wb") as bounds, open(source / layout.PAGES, "wb") as pages:
        bounds.write(np.zeros(1, layout.POSITION_TYPE).tobytes())
        for number, first in enumerate(range(0, documents, unit_documents)):
            ends = np.cumsum(draw.integers(2, 2 * mean_length - 1, min(unit_documents, documents - first)))
            bounds.write((tokens + ends).astype(layout.POSITION_TYPE).tobytes())
            shape = UnitShape(int(ends[-1]), len(ends), id_bytes=2, has_labels=False, has_given=False)
            pages.write(_write_unit(folder, number, shape).tobytes())
            table.append((number, shape.tokens, shape.entries, 0))
            tokens += shape.tokens
    with open(source / layout.CHECKSUMS, "wb") as checksums:
        checksums.truncate(documents * layout.CHECKSUM_TYPE.itemsize)
    (source / layout.UNIT_TABLE).write_bytes(np.array(table, layout.UNIT_TYPE).tobytes())
    (source / layout.STRETCHES).write_bytes(b"")
    (source / layout.FILES).write_text(json.dumps([]))

    stored = StoredSource(
        folder=source.name,
        role="train",
        name="",
        label="synthetic",
        weight=None,
        inputs=0,
        left_out={},
        notes=[],
        facts=_facts(end_of_text),
        tally=Tally(documents=documents, tokens=tokens, largest_id=0).to_json(),
        has_labels=False,
        unit_bytes=2 * tokens + documents * layout.ENTRY_TYPE.itemsize,
        counts=Counts(documents=documents, tokens=tokens, digest=_digest(source)),
        given_counts=None,
        files={
            file.name: StoredFile(bytes=file.stat().st_size, digest=disk.file_digest(file)) for file in source.iterdir()
        },
    )
    whole = Manifest(format_version=layout.FORMAT_VERSION, units=len(table), tokenizer=None, sources=[stored])
    manifest.write(CorpusFolder(str(folder)), whole)


def _write_unit(folder: Path, number: int, shape: UnitShape) -> np.ndarray:
    """Returns the checksums of its pages."""
    checksums = np.full(shape.pages, layout.page_checksum(bytes(PAGE_BYTES)), layout.CHECKSUM_TYPE)
    checksums[-1] = layout.page_checksum(bytes(shape.body_bytes - (shape.pages - 1) * PAGE_BYTES))
    path = folder / layout.unit_name(number)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.seek(shape.body_bytes)
        file.write(units.trailer(number, shape, checksums, notes=None))
    return checksums


def _digest(source: Path) -> str:
    digest = xxhash.xxh3_64()
    for name in (layout.BOUNDS, layout.CHECKSUMS):
        with open(source / name, "rb") as file:
            while block := file.read(_READ_BYTES):
                digest.update(block)
    return digest.hexdigest()


def _facts(end_of_text: int) -> Facts:
    return Facts(
        kind="input_ids",
        is_new_shape=False,
        holds_chats=False,
        trained_on=None,
        id_type="uint16",
        end_of_text=end_of_text,
        tokenizer=None,
        tokenizer_traits=None,
        options={"text_column": "input_ids", "columns": {}},
        settings={},
    )
