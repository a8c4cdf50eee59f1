"""Dividing a corpus's documents into those to train on and those to evaluate on."""

import itertools
from dataclasses import dataclass

import numpy as np

from hf_clm.data.store.array_builder import Builder, chunks
from hf_clm.data.store.arrays import Arrays, Built
from hf_clm.data.store.document_index import ArrayIndex
from hf_clm.data.store.documents import Tokens
from hf_clm.data.store.protocols import DocumentIndex, TokenReader, digest_of_documents
from hf_clm.data.store.row_places import Choice
from hf_clm.errors import UserError
from hf_clm.system import disk

_SEED = 0  # This is not the run's seed, so that every run holds out the same documents.
_SHORTEST_DOCUMENT = 2  # One token to predict, and one to predict it from.
_MOST_READ_PER_TOKEN = 2
_KEPT = "kept"
_HELD_OUT = "held-out"


@dataclass
class Side:
    index: ArrayIndex
    choice: Choice


def divide(index: DocumentIndex, arrays: Arrays, percentage: float) -> tuple[Side, Side]:
    """The documents that are kept, and those held out. They stay whole, unless there is only one."""
    if index.documents <= 1:
        built = _divide_one_document(index, percentage)
    else:
        count = min(max(1, round(index.documents * percentage / 100)), index.documents - 1)

        def build(builder: Builder) -> None:
            _write_sides(builder, index, is_held_out=_draw(builder, index.documents, count))

        built = arrays.get("holdout", build, items=index.documents, key=count)
    return _side(built, _KEPT), _side(built, _HELD_OUT)


def _draw(builder: Builder, documents: int, count: int) -> np.ndarray:
    """Marks the first `count` of `RandomState(_SEED).permutation(documents)`, which is this shuffle in the heap."""
    shuffled = builder.scratch(np.min_scalar_type(documents), documents)
    for start, end in chunks(documents):
        shuffled[start:end] = np.arange(start, end)
    np.random.RandomState(_SEED).shuffle(shuffled)
    is_held_out = builder.scratch(bool, documents)
    for start, end in chunks(count):
        is_held_out[shuffled[start:end]] = True
    return is_held_out


def _divide_one_document(index: DocumentIndex, percentage: float) -> Built:
    tail_length = max(_SHORTEST_DOCUMENT, round(index.tokens * percentage / 100))
    head_length = index.tokens - tail_length
    if head_length < _SHORTEST_DOCUMENT:
        raise UserError(f"{index.tokens} tokens are too few to hold any out. Add data, or give a validation_file.")
    # The tail gets the inverted checksum, so that it never counts as a copy of the head.
    checksums = None if index.checksums is None else np.append(index.checksums, ~index.checksums)
    bounds = np.array([0, head_length, index.tokens])
    head_and_tail = ArrayIndex(bounds, checksums, digest=disk.digest_of([index.digest, head_length]))
    is_tail = np.array([False, True])
    return Arrays().get("holdout", lambda builder: _write_sides(builder, head_and_tail, is_tail), items=2)


def _write_sides(builder: Builder, index: DocumentIndex, is_held_out: np.ndarray) -> None:
    for side in (_KEPT, _HELD_OUT):
        _write_side(builder, side, index, is_held_out)


def _write_side(builder: Builder, side: str, index: DocumentIndex, is_held_out: np.ndarray) -> None:
    bounds = builder.growing(f"{side}-bounds", np.int64)
    checksums = builder.growing(f"{side}-checksums", np.uint32)
    origins = builder.growing(f"{side}-stretch-origins", np.int64)
    stretch_bounds = builder.growing(f"{side}-stretch-bounds", np.int64)
    tokens = 0
    is_last_chosen = False
    for start, end in chunks(index.documents):
        is_chosen = is_held_out[start:end] == (side == _HELD_OUT)
        old_bounds = index.bounds[start : end + 1]
        lengths = np.diff(old_bounds) * is_chosen
        new_starts = tokens + np.cumsum(lengths) - lengths
        bounds.append(new_starts[is_chosen])
        if index.checksums is not None:
            checksums.append(index.checksums[start:end][is_chosen])
        # Neighbours that are both chosen form one stretch.
        begins_stretch = is_chosen & ~np.append(is_last_chosen, is_chosen[:-1])
        origins.append(old_bounds[:-1][begins_stretch])
        stretch_bounds.append(new_starts[begins_stretch])
        tokens += int(lengths.sum())
        is_last_chosen = bool(is_chosen[-1])
    bounds.append([tokens])
    stretch_bounds.append([tokens])
    if index.checksums is None:
        builder.values[side] = disk.digest_of([index.digest, side, len(bounds)])
    else:
        builder.values[side] = digest_of_documents(bounds.so_far(), checksums.so_far())


def _side(built: Built, side: str) -> Side:
    checksums = built[f"{side}-checksums"]
    index = ArrayIndex(built[f"{side}-bounds"], checksums if len(checksums) else None, digest=built.values[side])
    return Side(index, Choice(origins=built[f"{side}-stretch-origins"], bounds=built[f"{side}-stretch-bounds"]))


class ChosenTokens:
    """A `TokenReader` over some stretches of another's tokens."""

    def __init__(self, reader: TokenReader, choice: Choice) -> None:
        self._reader = reader
        self._origins, self._bounds = choice

    @property
    def has_labels(self) -> bool:
        return self._reader.has_labels

    @property
    def verified(self) -> bool:
        return self._reader.verified

    def read(self, start: int, end: int) -> Tokens:
        stretches = self._stretches(start, end)
        first, last = stretches[0][0], stretches[-1][1]
        if len(stretches) == 1:
            return self._reader.read(first, last)
        if last - first > _MOST_READ_PER_TOKEN * (end - start):
            return Tokens.join([self._reader.read(*stretch) for stretch in stretches])
        # Where documents are short, one read that takes the gaps too is much quicker than many.
        ids, labels = self._reader.read(first, last)
        chosen = [slice(origin - first, stretch_end - first) for origin, stretch_end in stretches]
        return Tokens(
            ids=np.concatenate([ids[each] for each in chosen]),
            labels=None if labels is None else np.concatenate([labels[each] for each in chosen]),
        )

    def notice_changes(self) -> None:
        self._reader.notice_changes()

    def fetch_ahead(self, starts: np.ndarray, ends: np.ndarray) -> None:
        stretches = []
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            stretches += self._stretches(start, end)
        self._reader.fetch_ahead(*np.array(stretches, np.int64).reshape(-1, 2).T)

    def _stretches(self, start: int, end: int) -> list[tuple[int, int]]:
        """Where these tokens lie among the other reader's."""
        first = int(self._bounds.searchsorted(start, "right")) - 1
        last = int(self._bounds.searchsorted(end))
        bounds = self._bounds[first : last + 1].tolist()
        stretches = []
        for origin, (low, high) in zip(self._origins[first:last].tolist(), itertools.pairwise(bounds), strict=True):
            if high > low:  # Token files may hold empty documents.
                stretches.append((origin + max(start, low) - low, origin + min(end, high) - low))
        return stretches
