"""How a source's documents are cut into samples. Stored and streamed tokens both follow this one rule."""

from dataclasses import dataclass

import numpy as np

# The values of too_long.
SPLIT = "split"
TRUNCATE = "truncate"
DROP = "drop"


class Sample(dict[str, np.ndarray]):
    """Holds input_ids, and where they are needed, labels and position_ids."""

    source: int = 0  # Its source's number in a mixture.
    # Only a stream's samples have these: where each part starts and ends, counted as a SourcePosition's offset is.
    spans: np.ndarray

    def copied(self) -> "Sample":
        """With arrays of its own."""
        other = Sample({name: array.copy() for name, array in self.items()})
        other.source = self.source
        return other


def sample(ids: np.ndarray, labels: np.ndarray | None, starts: np.ndarray | None = None) -> Sample:
    """`starts` are the places within the sample where a document begins, if documents are isolated."""
    result = Sample(input_ids=ids)
    if labels is not None:
        result["labels"] = labels
    if starts is not None:
        result["position_ids"] = _positions_within_documents(len(ids), starts)
    return result


def _positions_within_documents(length: int, starts: np.ndarray) -> np.ndarray:
    marked_starts = np.zeros(length, int)
    marked_starts[starts] = starts
    latest_start = np.maximum.accumulate(marked_starts)
    return np.arange(length) - latest_start


@dataclass(frozen=True)
class Packing:
    """Packed documents are joined and cut every `block_size` tokens. Otherwise each is cut so on its own.

    With `whole`, they are not joined, and those that fit into one block together then share it.
    Bounds, here and in the rest of this package, are where each item starts, and then where the last one ends.
    """

    block_size: int
    packed: bool
    isolate_documents: bool = False
    whole: bool = False
    too_long: str = SPLIT  # What becomes of a document longer than a block, before any packing.
    like_trl: bool = False  # Whether whole documents share their blocks as they do in TRL.

    @property
    def isolates(self) -> bool:
        """Whether samples carry position_ids. A sample that is not packed has only one document."""
        return self.whole or (self.packed and self.isolate_documents)

    @property
    def keeps_tokens_in_place(self) -> bool:
        """Whether the samples, laid end to end, are all the documents in their order."""
        return self.too_long == SPLIT and not self.whole

    def sample_bounds(self, document_bounds: np.ndarray) -> np.ndarray:
        tokens = int(document_bounds[-1])
        if self.packed:
            starts = np.arange(0, tokens, self.block_size)
        else:
            starts = self._starts_within_documents(document_bounds)
        return np.append(starts, tokens)

    def _starts_within_documents(self, document_bounds: np.ndarray) -> np.ndarray:
        lengths = np.diff(document_bounds).astype(np.int64, copy=False)
        samples_per_document = (lengths + self.block_size - 1) // self.block_size
        first_sample_of_document = np.cumsum(samples_per_document) - samples_per_document
        # From here on, each array has one entry for each sample.
        sample_numbers = np.arange(samples_per_document.sum())
        numbers_within_document = sample_numbers - np.repeat(first_sample_of_document, samples_per_document)
        document_starts = np.repeat(document_bounds[:-1], samples_per_document)
        return document_starts + numbers_within_document * self.block_size

    def document_starts(self, document_bounds: np.ndarray, start: int, end: int) -> np.ndarray:
        """Where documents begin within the sample from `start` to `end`, counted from its first token."""
        first = document_bounds.searchsorted(start)
        last = document_bounds.searchsorted(end)
        return document_bounds[first:last] - start
