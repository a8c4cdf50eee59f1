"""Which tokens of a corpus lie in which sample. Only their places are kept, so the token store serves every choice."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.whole_blocks import ranges


class Spans(NamedTuple):
    """What some samples are made of. Each array has an entry for each row, or part of a row, in one of them."""

    sample: np.ndarray  # Counted among those samples.
    starts: np.ndarray  # In the corpus.
    ends: np.ndarray
    is_apart: np.ndarray  # Whether its first token is not predicted.


@dataclass(frozen=True)
class BlockBounds:
    """Stands for the array of bounds that cuts so many tokens into blocks."""

    tokens: int
    block_size: int

    def __len__(self) -> int:
        return -(-self.tokens // self.block_size) + 1

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        return np.minimum(numbers * self.block_size, self.tokens)

    def item(self, number: int) -> int:
        return min(number * self.block_size, self.tokens)


SampleBounds: TypeAlias = np.ndarray | BlockBounds


class Pieces(ABC):
    """Stretches of a corpus, each within one row, laid end to end in the order of the samples."""

    sample_bounds: SampleBounds
    in_place: bool  # Whether they are the corpus's documents, just as those lie.
    # The pieces that are in no sample, since they have no target.
    skipped = 0
    skipped_tokens = 0

    @abstractmethod
    def spans(self, samples: np.ndarray) -> Spans: ...

    def joined_spans(self, samples: np.ndarray) -> Spans:
        """The same tokens, but one span may serve for all the rows of a sample. That needs no look at the rows."""
        return self.spans(samples)

    def _overlaps(self, bounds: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, Spans]:
        """The piece of each span, and the spans as they lie among the pieces, whose `bounds` these are."""
        sample_starts = self.sample_bounds[samples]
        sample_ends = self.sample_bounds[samples + 1]
        first_pieces = bounds.searchsorted(sample_starts, "right") - 1
        piece_counts = bounds.searchsorted(sample_ends) - first_pieces
        # From here on, each array has one entry for each span.
        pieces = ranges(first_pieces, piece_counts)
        sample = np.repeat(np.arange(len(samples)), piece_counts)
        starts = np.maximum(bounds[pieces], sample_starts[sample])
        ends = np.minimum(bounds[pieces + 1], sample_ends[sample])
        return pieces, Spans(sample, starts, ends, is_apart=starts == sample_starts[sample])


@dataclass
class PiecesInPlace(Pieces):
    corpus: Corpus
    packing: Packing
    sample_bounds: SampleBounds
    in_place = True

    def spans(self, samples: np.ndarray) -> Spans:
        if not self.packing.packed:
            return self.joined_spans(samples)
        _, (sample, starts, ends, is_apart) = self._overlaps(self.corpus.bounds, samples)
        kept = ends > starts  # Token files may hold empty documents.
        return Spans(sample[kept], starts[kept], ends[kept], is_apart=is_apart[kept] | self.packing.isolates)

    def joined_spans(self, samples: np.ndarray) -> Spans:
        return Spans(
            sample=np.arange(len(samples)),
            starts=self.sample_bounds[samples],
            ends=self.sample_bounds[samples + 1],
            is_apart=np.ones(len(samples), bool),
        )


@dataclass
class MovedPieces(Pieces):
    origins: np.ndarray  # Where each starts in the corpus.
    bounds: np.ndarray
    sample_bounds: SampleBounds
    # For each, whether its first token is kept from being a target of the piece before. None if that holds for all.
    is_apart: np.ndarray | None
    skipped: int = 0
    skipped_tokens: int = 0
    in_place = False

    def spans(self, samples: np.ndarray) -> Spans:
        pieces, (sample, starts, ends, is_first) = self._overlaps(self.bounds, samples)
        to_corpus = self.origins[pieces] - self.bounds[pieces]
        is_apart = np.ones(len(pieces), bool) if self.is_apart is None else self.is_apart[pieces] | is_first
        return Spans(sample, starts + to_corpus, ends + to_corpus, is_apart=is_apart)
