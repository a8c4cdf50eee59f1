"""Counting the documents of one corpus that another holds too. Each is known by its length and its checksum."""

import itertools
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from hf_clm.data.store.array_builder import Builder, chunks
from hf_clm.data.store.arrays import Arrays
from hf_clm.data.store.document_index import IndexWriter
from hf_clm.data.store.documents import Documents
from hf_clm.data.store.protocols import DocumentIndex, TokenReader
from hf_clm.system import console

# A corpus without checksums is read to take them, if it has no more tokens than this.
MOST_TOKENS_READ = 250_000_000
_TOKENS_READ_AT_ONCE = 1 << 20
_TOKENS_PER_ITEM = 256  # Reading so many costs about as much as going through one document.
_CHECKSUM_BITS = 32
_LARGEST_FILTER_BITS = 22
_SPARE_FILTER_BITS = 5  # So at most one in 32 of the filter's places is taken, until it has its largest size.


class _Corpus(Protocol):
    reader: TokenReader
    index: DocumentIndex
    arrays: Arrays


def count_shared(ours: _Corpus, theirs: _Corpus) -> int | None:
    if not ours.index.documents or not theirs.index.documents:
        return 0
    if any(each.index.tokens > MOST_TOKENS_READ and each.index.checksums is None for each in (ours, theirs)):
        console.note(
            "not checked: whether evaluation documents also occur in the training data. "
            f"Token files have no checksums, and these have over {MOST_TOKENS_READ:,} tokens to read."
        )
        return None

    def build(builder: Builder) -> None:
        builder.values["shared"] = _count(builder, ours, theirs)

    built = ours.arrays.get("overlap", build, items=_items(ours) + _items(theirs), key=theirs.index.digest)
    return built.values["shared"]


def _items(corpus: _Corpus) -> int:
    return max(corpus.index.documents, corpus.index.tokens // _TOKENS_PER_ITEM)


def _count(builder: Builder, ours: _Corpus, theirs: _Corpus) -> int:
    our_keys = builder.scratch(np.int64, ours.index.documents)
    # The other corpus may be huge. A filter on the keys' low bits spares us searching for most of it.
    filter_size = 1 << min(_LARGEST_FILTER_BITS, len(our_keys).bit_length() + _SPARE_FILTER_BITS)
    low_bits = filter_size - 1
    occurs_here = np.zeros(filter_size, bool)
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
    checksums = corpus.index.checksums
    if checksums is None:
        built = corpus.arrays.get("checksums", lambda builder: _take_checksums(builder, corpus), items=_items(corpus))
        checksums = built["checksums"]
    for start, end in chunks(corpus.index.documents):
        lengths = np.diff(corpus.index.bounds[start : end + 1])
        yield start, (lengths << _CHECKSUM_BITS) + checksums[start:end]


def _take_checksums(builder: Builder, corpus: _Corpus) -> None:
    writer = IndexWriter(builder)
    for start, end in chunks(corpus.index.documents):
        for bounds, continues in _batches(corpus.index.bounds[start : end + 1]):
            lengths = np.diff(bounds)
            ids, labels = corpus.reader.read(bounds.item(0), bounds.item(-1)) if lengths.any() else (lengths[:0], None)
            documents = Documents(ids, lengths, continues=np.full(len(lengths), continues), labels=labels)
            writer.add(lengths, documents.computed_checksums(), documents.continues)


def _batches(bounds: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """The bounds of what is read at once, and whether it is a piece of a long document that goes on."""
    is_long = np.diff(bounds) > _TOKENS_READ_AT_ONCE
    begins_batch = is_long[1:] | (np.diff(bounds[:-1] // _TOKENS_READ_AT_ONCE) > 0)
    for first, last in itertools.pairwise([0, *(np.flatnonzero(begins_batch) + 1).tolist(), len(is_long)]):
        if not is_long[first]:
            yield bounds[first : last + 1], False
            continue
        start, end = bounds.item(first), bounds.item(last)
        for piece_start in range(start, end, _TOKENS_READ_AT_ONCE):
            piece_end = min(piece_start + _TOKENS_READ_AT_ONCE, end)
            yield np.array([piece_start, piece_end]), piece_end < end
