"""Opening a prepared corpus, and making a `Corpus` of one or more of its sources."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_clm.data.prepared import damage, layout, progress, units
from hf_clm.data.prepared import manifest as manifests
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import UnitShape
from hf_clm.data.prepared.manifest import Facts, StoredSource
from hf_clm.data.prepared.pages import UnitPages
from hf_clm.data.prepared.places import GivenPlaces, StoredPlaces
from hf_clm.data.prepared.readers import GivenTokens, JoinedTokens, StoredIndex, UnitTokens
from hf_clm.data.prepared.stored_file import ListedFile
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.store.allowance import Allowance
from hf_clm.data.store.array_builder import Builder, chunks
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.store.document_index import ArrayIndex, IndexWriter
from hf_clm.data.store.row_places import RowPlaces
from hf_clm.data.store.tally import Tally
from hf_clm.errors import UserError, first_line
from hf_clm.system import disk

# A local corpus of up to this size is verified whole at the start, so that damage shows before the model loads.
_BYTES_VERIFIED_WHEN_OPENED = 1 << 28
_VERIFIED_IN_ALL = Allowance(1 << 30)
_BYTES_VERIFIED_AT_ONCE = 1 << 22
_BYTE = np.dtype(np.uint8)


class PreparedCorpus:
    """Opening it reads only the manifest, and nothing ever writes to it."""

    def __init__(self, folder: CorpusFolder) -> None:
        path, label = folder.path / layout.MANIFEST, folder.label_of(layout.MANIFEST)
        if not path.is_file():
            raise UserError(progress.describe_missing(folder))
        self.folder = folder
        with damage.reading(label):  # Through its path, a URL gives the version that the job keeps to.
            self.manifest = manifests.parse(path.read_bytes(), label)
        if folder.is_remote:  # These listings spare each file a request of its own, and the other ranks get them too.
            for name in (layout.SOURCES, layout.UNITS):
                list((folder.path / name).iterdir())
        self.sources = {stored["folder"]: Part(self, stored) for stored in self.manifest["sources"]}

    @property
    def has_tokenizer(self) -> bool:
        return self.manifest["tokenizer"] is not None

    @property
    def tokenizer_label(self) -> str:
        return self.folder.label_of(layout.TOKENIZER)

    def tokenizer_file(self, name: str) -> bytes:
        listed = self.manifest["tokenizer"] or {}
        return ListedFile(self.folder, f"{layout.TOKENIZER}/{name}", listed[name]).read()

    def load_tokenizer(self, *, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
        """From verified copies of the listed files, so that no other file in the folder has a say."""
        with tempfile.TemporaryDirectory() as copy:
            for name in self.manifest["tokenizer"] or {}:
                Path(copy, name).parent.mkdir(parents=True, exist_ok=True)
                Path(copy, name).write_bytes(self.tokenizer_file(name))
            try:
                tokenizer = AutoTokenizer.from_pretrained(copy, trust_remote_code=trust_remote_code)
            except Exception as error:  # Each tokenizer library raises errors of its own classes.
                problem = f"the tokenizer in {self.tokenizer_label} does not load ({first_line(error)})"
                raise UserError(f"{problem}. Name the same one with tokenizer_name.") from error
        tokenizer.name_or_path = self.tokenizer_label
        return tokenizer

    @cached_property
    def present_units(self) -> set[int]:
        path = self.folder.path / layout.UNITS
        if isinstance(path, Path):
            return units.whole_units(self.folder)
        return units.numbers_in(f"{folder.name}/{file.name}" for folder in path.iterdir() for file in folder.iterdir())

    @cached_property
    def is_verified_when_opened(self) -> bool:
        size = sum(stored["unit_bytes"] for stored in self.manifest["sources"])
        if self.folder.is_remote or size > min(_BYTES_VERIFIED_WHEN_OPENED, _VERIFIED_IN_ALL.left):
            return False
        _VERIFIED_IN_ALL.take(size, owner=self)
        return True


@dataclass(eq=False)
class Part:
    """One source of a prepared corpus."""

    corpus: PreparedCorpus
    stored: StoredSource

    @property
    def facts(self) -> Facts:
        return self.stored["facts"]

    @property
    def label(self) -> str:
        folder = self.corpus.folder
        return folder.label if len(self.corpus.sources) == 1 else folder.label_of(self._subfolder)

    def tally(self, *, as_given: bool) -> Tally:
        tally = Tally.from_json(self.stored["tally"])
        given = self.stored["given_counts"]
        if as_given and given is not None:
            if given["documents"] < tally.documents:
                tally.skipped["nothing_to_predict"] += tally.documents - given["documents"]
            tally.documents = given["documents"]
            tally.tokens = given["tokens"]
        return tally

    def open(self, cache: Path | None, *, as_given: bool) -> Corpus:
        """`as_given` leaves out the end-of-text tokens that rows of ids have got."""
        counts, given = self.stored["counts"], self.stored["given_counts"]
        if not as_given or given is None or given["digest"] == counts["digest"]:
            given = None
        arrays = Arrays(cache, (given or counts)["digest"], used_for=self.label)
        files = {name: self._file(name, arrays) for name in self.stored["files"]}
        pages, shapes = self._pages(files)
        id_type = layout.ID_TYPES[self.facts["id_type"]]
        if given is None:
            index = StoredIndex(counts, files[layout.BOUNDS], files[layout.CHECKSUMS])
            watched = index.files
        else:
            index = StoredIndex(given, files[layout.GIVEN_BOUNDS], files[layout.GIVEN_CHECKSUMS])
            watched = [*index.files, files[layout.GIVEN_STARTS]]
        for file in [files[layout.PAGES], *watched]:
            file.check_size()
        if self.corpus.is_verified_when_opened:
            _verify_whole(pages, watched)

        reader = UnitTokens(pages, shapes, id_type, watched=watched)
        places = StoredPlaces(
            tokens=counts["tokens"],
            pages=pages,
            shapes=shapes,
            reader=reader,
            stretches_file=files[layout.STRETCHES],
            names_file=files[layout.FILES],
        )
        if given is None:
            return Corpus(reader, index, RowPlaces([places]), arrays)
        given_reader = GivenTokens(reader, index, starts=files[layout.GIVEN_STARTS])
        return Corpus(given_reader, index, RowPlaces([GivenPlaces(index.tokens, places, given_reader)]), arrays)

    @property
    def _subfolder(self) -> str:
        return f"{layout.SOURCES}/{self.stored['folder']}"

    def _file(self, name: str, memory: Arrays) -> ListedFile:
        return ListedFile(self.corpus.folder, f"{self._subfolder}/{name}", self.stored["files"][name], memory)

    def _pages(self, files: dict[str, ListedFile]) -> tuple[UnitPages, list[UnitShape]]:
        folder = self.corpus.folder
        table = np.frombuffer(files[layout.UNIT_TABLE].read(), layout.UNIT_TYPE).tolist()
        absent = [number for number, *_ in table if number not in self.corpus.present_units]
        if absent:
            raise damage.missing(folder.label_of(layout.unit_name(absent[0])), others=len(absent) - 1)
        files[layout.PAGES].check_size()
        id_bytes = layout.ID_TYPES[self.facts["id_type"]].itemsize
        has_given = self.stored["given_counts"] is not None
        shapes = [
            UnitShape(tokens, entries, id_bytes=id_bytes, has_labels=bool(has_labels), has_given=has_given)
            for _, tokens, entries, has_labels in table
        ]
        names = [layout.unit_name(number) for number, *_ in table]
        return UnitPages(folder, names, shapes, page_checksums=files[layout.PAGES]), shapes


def joined(corpora: Sequence[Corpus], cache: Path | None, label: str = "") -> Corpus:
    """The same as if their sources had been prepared together. Its bounds and checksums are made in the cache."""
    if len(corpora) == 1:
        return corpora[0]

    def build(builder: Builder) -> None:
        writer = IndexWriter(builder)
        for corpus in corpora:
            checksums = corpus.index.checksums
            assert checksums is not None
            for start, end in chunks(corpus.documents):
                writer.add(np.diff(corpus.bounds[start : end + 1]), checksums[start:end], np.zeros(end - start, bool))
        writer.finish()

    arrays = Arrays(cache, disk.digest_of([corpus.digest() for corpus in corpora]), used_for=label)
    index = ArrayIndex.of(arrays.get("joined", build, items=sum(corpus.documents for corpus in corpora)))
    return Corpus(
        reader=JoinedTokens([corpus.reader for corpus in corpora], [corpus.tokens for corpus in corpora]),
        index=index,
        places=RowPlaces([placed for corpus in corpora for placed in corpus.places.tokens]),
        arrays=arrays.child(index.digest),
    )


def _verify_whole(pages: UnitPages, files: Sequence[ListedFile]) -> None:
    for file in files:
        file.verify()
    for unit, size in enumerate(pages.body_bytes):
        for start in range(0, size, _BYTES_VERIFIED_AT_ONCE):
            pages.read(unit, start, min(_BYTES_VERIFIED_AT_ONCE, size - start), _BYTE)
