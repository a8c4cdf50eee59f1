"""Counting the documents of one corpus that another holds too."""

import itertools
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from hf_clm.data.store.array_builder import Builder, chunks
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.store.documents import Documents
from hf_clm.data.store.protocols import DocumentIndex, TokenReader

_CHECKSUM_BITS = 32
_FILTER_SIZE = 1 << 22
# A corpus without checksums is read to take them, if it has no more tokens than this.
MOST_TOKENS_READ = 1 << 28
_TOKENS_READ_AT_ONCE = 1 << 20


class _Corpus(Protocol):
    reader: TokenReader
    index: DocumentIndex
    arrays: Arrays


def count_shared(ours: _Corpus, theirs: _Corpus) -> int | None:
    if not ours.index.documents or not theirs.index.documents:
        return 0
    if any(each.index.tokens > MOST_TOKENS_READ and each.index.checksums is None for each in (ours, theirs)):
        return None

    def build(builder: Builder) -> None:
        theirs.arrays.verify_whole()
        builder.values["shared"] = _count(builder, ours, theirs)

    items = ours.index.documents + theirs.index.documents
    return ours.arrays.get("overlap", build, items=items, key=theirs.index.digest).values["shared"]


def _count(builder: Builder, ours: _Corpus, theirs: _Corpus) -> int:
    our_keys = builder.scratch(np.int64, ours.index.documents)
    # The other corpus may be huge. A filter on the keys' low bits spares us searching for most of it.
    low_bits = _FILTER_SIZE - 1
    occurs_here = np.zeros(_FILTER_SIZE, bool)
    for first, keys in _keys(ours):
        our_keys[first : first + len(keys)] = keys
        occurs_here[keys & low_bits] = True
    our_keys.sort()

    is_found = builder.scratch(bool, len(our_keys))  # Of equal keys, only the first is marked.
    for _, keys in _keys(theirs):
        candidates = np.sort(keys[occurs_here[keys & low_bits]])
        places = np.minimum(our_keys.searchsorted(candidates), len(our_keys) - 1)
        is_found[places[our_keys[places] == candidates]] = True
    return sum(int(is_found[our_keys.searchsorted(our_keys[start:end])].sum()) for start, end in chunks(len(our_keys)))


def _keys(corpus: _Corpus) -> Iterator[tuple[int, np.ndarray]]:
    """Each document's length and checksum as one number. They come in chunks, each after its first's number."""
    for start, end in chunks(corpus.index.documents):
        bounds = corpus.index.bounds[start : end + 1]
        stored = corpus.index.checksums
        checksums = _computed_checksums(corpus.reader, bounds) if stored is None else stored[start:end]
        yield start, (np.diff(bounds) << _CHECKSUM_BITS) + checksums


def _computed_checksums(reader: TokenReader, bounds: np.ndarray) -> np.ndarray:
    checksums = np.zeros(len(bounds) - 1, np.uint32)
    begins_read = np.flatnonzero(np.diff(bounds[:-1] // _TOKENS_READ_AT_ONCE)) + 1
    for first, last in itertools.pairwise([0, *begins_read.tolist(), len(checksums)]):
        if bounds[last] > bounds[first]:
            ids, labels = reader.read(bounds.item(first), bounds.item(last))
            lengths = np.diff(bounds[first : last + 1])
            documents = Documents(ids, lengths, continues=np.zeros(len(lengths), bool), labels=labels)
            checksums[first:last] = documents.computed_checksums()
    return checksums
