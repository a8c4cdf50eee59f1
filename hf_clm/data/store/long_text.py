"""The tokens of a long text, from windows of it. A tokenizer takes over 100 bytes for each character that it is given.

Each window starts within the one before, and their overlap is tokenized on its own too. Where the earlier window ends
with the overlap's later tokens, and the later window starts with its earlier tokens, the two agree about the tokens
in the overlap's middle, and are joined there. This needs no spaces in the text, and no knowledge of the tokenizer.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hf_clm.data.reading.cutting import SEAM_SEARCH_CHARACTERS, find_seam

# These lengths are in characters.
_WINDOW = 16_384  # Tokenizers slow down on longer strings, and give each string to a single thread.
SHORTEST_LONG_TEXT = 2 * _WINDOW
_WINDOW_WITHOUT_SEAM = 5 * _WINDOW
_LARGEST_WINDOW = 1 << 20
_OVERLAP = 256
_WIDE_OVERLAP = 2048
_LONGEST_TOKEN = 128

_FEWEST_OVERLAP_TOKENS = 6  # With fewer, a third of the overlap is too little to show that two windows agree.

Tokenize = Callable[[str], list[int]]


@dataclass
class Window:
    """The characters from `start` to `end`, and their tokens. Near its edges these may differ from the whole text's."""

    start: int
    end: int
    ids: list[int]
    keep_from: int = 0
    keep_to: int | None = None

    @property
    def kept(self) -> slice:
        """The tokens that this window gives to the whole text."""
        return slice(self.keep_from, self.keep_to)


class LongText:
    def __init__(self, text: str) -> None:
        self.text = text
        self.window_ends = _window_ends(text)

    def pieces(self) -> Iterator[str]:
        """What to tokenize: the first window, then each overlap and the window that starts with it."""
        yield self.text[: self.window_ends[0]]
        for previous_end, end in itertools.pairwise(self.window_ends):
            start = previous_end - _OVERLAP
            yield self.text[start:previous_end]
            yield self.text[start:end]

    def windows(self, tokenized_pieces: Iterator[list[int]], tokenize: Tokenize) -> Iterator[Window]:
        """`tokenized_pieces` gives the tokens of `pieces`. `tokenize` serves the few windows that have to be redone."""
        left = Window(start=0, end=self.window_ends[0], ids=next(tokenized_pieces))
        for end in self.window_ends[1:]:
            overlap = next(tokenized_pieces)
            planned = Window(start=left.end - _OVERLAP, end=end, ids=next(tokenized_pieces))
            right = planned if _try_to_join(left, overlap, planned) else self._shifted_window(left, end, tokenize)
            if right is not None:
                yield left
                left = right
            elif end - left.start <= _LARGEST_WINDOW:
                # One token may span the whole overlap, so the left window grows to cover the right one.
                ids = tokenize(self.text[left.start : end])
                left = Window(start=left.start, end=end, ids=ids, keep_from=left.keep_from)
            else:
                # The window cannot grow any more, so the text is simply cut at its end.
                yield left
                left = Window(start=left.end, end=end, ids=tokenize(self.text[left.end : end]))
        yield left

    def _shifted_window(self, left: Window, end: int, tokenize: Tokenize) -> Window | None:
        """A window that joins `left`. In a text such as "aaaa…", only one that starts where a token starts does."""
        earliest = left.end - _WIDE_OVERLAP
        for start in range(earliest, earliest + _LONGEST_TOKEN):
            overlap = tokenize(self.text[start : left.end])
            if _ends_with(left, overlap):
                right = Window(start=start, end=end, ids=tokenize(self.text[start:end]))
                return right if _try_to_join(left, overlap, right) else None
        return None


def _window_ends(text: str) -> list[int]:
    ends = []
    start = 0
    while len(text) - start >= SHORTEST_LONG_TEXT:
        end = _end_of_window(text, start)
        if end >= len(text):
            break
        ends.append(end)
        start = end
    return [*ends, len(text)]


def _end_of_window(text: str, start: int) -> int:
    """We prefer a seam, because what follows a seam cannot change the tokens far before it."""
    latest_end = start + _WINDOW_WITHOUT_SEAM
    for search_start in range(start + _WINDOW, latest_end, SEAM_SEARCH_CHARACTERS):
        end = find_seam(text, search_start)
        if end is not None:
            return end
    return latest_end


def _ends_with(left: Window, overlap: list[int]) -> bool:
    """Whether the window ends with the last two thirds of the overlap's tokens."""
    if len(overlap) < _FEWEST_OVERLAP_TOKENS:
        return False
    tail = overlap[len(overlap) // 3 :]
    tail_start = len(left.ids) - len(tail)
    return tail_start >= left.keep_from and left.ids[tail_start:] == tail


def _try_to_join(left: Window, overlap: list[int], right: Window) -> bool:
    """If the windows agree about the middle third of their overlap, mark where one gives way to the other."""
    head = overlap[: 2 * len(overlap) // 3]
    if not _ends_with(left, overlap) or right.ids[: len(head)] != head:
        return False
    middle = len(overlap) // 2
    left.keep_to = len(left.ids) - len(overlap) + middle
    right.keep_from = middle
    return True
