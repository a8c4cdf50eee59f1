"""From a token of the token store back to its row, by the numbers in its part."""

import functools
from dataclasses import dataclass
from pathlib import Path

from hf_clm.data.reading.row_names import RowNames
from hf_clm.data.store import part_format
from hf_clm.data.store.index import Damaged, Piece
from hf_clm.data.store.part import Part, report
from hf_clm.data.store.row_places import CountLineBreaks, RowPlace, place_in
from hf_clm.data.store.stamp import Stamp

_PARTS_KEPT_OPEN = 16


@dataclass(slots=True)
class PieceTokens:
    """The `PlacedTokens` of one piece. Its part is opened only when somebody asks."""

    names: RowNames
    folder: Path
    piece: Piece

    @property
    def tokens(self) -> int:
        return self.piece.tally.tokens

    def place_of(self, token: int, count_line_breaks: CountLineBreaks | None) -> RowPlace:
        path = self.folder / self.piece.part
        try:
            part = _opened(path, Stamp.of(path))
        except Damaged as damage:
            raise report(path, damage) from None
        for batch in part.batches(self.piece.first_row, self.piece.end_row):
            tokens = part_format.tokens_in(batch)
            if token < tokens:
                return place_in(part_format.from_batch(batch), token, self.names, count_line_breaks)
            token -= tokens
        raise IndexError(token)


@functools.lru_cache(_PARTS_KEPT_OPEN)
def _opened(path: Path, stamp: Stamp | None) -> Part:
    """With the stamp, a part that has been written to is opened and verified again."""
    return Part(path)
