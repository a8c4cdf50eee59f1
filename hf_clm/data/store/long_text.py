"""The tokens of a long text, from windows of it. A tokenizer takes over 100 bytes for each character that it is given.

Each window starts within the one before, and their overlap is tokenized on its own too. Where the earlier window ends
with the overlap's later tokens, and the later window starts with its earlier tokens, the two agree about the tokens
in the overlap's middle, and are joined there. This needs no spaces in the text, and no knowledge of the tokenizer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hf_clm.data.reading.cutting import REACH, seam

WINDOW = 16_384  # characters; tokenizers slow down on longer strings, and give each to a single thread
_WINDOW_WITHOUT_SEAM = 5 * WINDOW
_LARGEST_WINDOW = 1 << 20
_OVERLAP = 256
_WIDE_OVERLAP = 2048
_LONGEST_TOKEN = 128


@dataclass
class Window:
    """Characters `start` to `end`, and their tokens. Those from `first` to `last` are tokens of the whole text."""

    start: int
    end: int
    ids: list[int]
    first: int = 0
    last: int | None = None


class LongText:
    def __init__(self, text: str) -> None:
        self.text, self.ends = text, _window_ends(text)

    def pieces(self) -> Iterator[str]:
        """What to tokenize: the first window, then each overlap and the window that starts with it."""
        yield self.text[: self.ends[0]]
        for before, end in zip(self.ends, self.ends[1:], strict=False):
            yield self.text[before - _OVERLAP : before]
            yield self.text[before - _OVERLAP : end]

    def windows(self, encoded: Iterator[list[int]], encode: Callable[[str], list[int]]) -> Iterator[Window]:
        """`encoded` gives the tokens of `pieces`. `encode` serves the few windows that have to be moved."""
        left = Window(0, self.ends[0], next(encoded))
        for end in self.ends[1:]:
            overlap, planned = next(encoded), Window(left.end - _OVERLAP, end, next(encoded))
            right = planned if _join(left, overlap, planned) else self._moved(left, end, encode)
            if right is None and end - left.start <= _LARGEST_WINDOW:  # a token may span the whole overlap
                left = Window(left.start, end, encode(self.text[left.start : end]), left.first)
                continue
            yield left
            left = right or Window(left.end, end, encode(self.text[left.end : end]))
        yield left

    def _moved(self, left: Window, end: int, encode: Callable[[str], list[int]]) -> Window | None:
        """A window that agrees with `left`. In a run such as "aaaa…", only one that starts in step with it does."""
        earliest = left.end - _WIDE_OVERLAP
        for start in range(earliest, earliest + _LONGEST_TOKEN):
            overlap = encode(self.text[start : left.end])
            if _ends_with(left, overlap):
                right = Window(start, end, encode(self.text[start:end]))
                return right if _join(left, overlap, right) else None
        return None


def _window_ends(text: str) -> list[int]:
    """At seams, where there are any: there, what follows cannot change the tokens far back."""
    ends = [0]
    while len(text) - ends[-1] >= 2 * WINDOW:
        limit = ends[-1] + _WINDOW_WITHOUT_SEAM
        seams = (seam(text, at) for at in range(ends[-1] + WINDOW, limit, REACH))
        end = next(filter(None, seams), limit)
        if end >= len(text):
            break
        ends.append(end)
    return [*ends[1:], len(text)]


def _ends_with(left: Window, overlap: list[int]) -> bool:
    """Whether the window ends with the last two thirds of the overlap's tokens."""
    tail = overlap[len(overlap) // 3 :]
    return len(overlap) >= 6 and len(left.ids) - len(tail) >= left.first and left.ids[-len(tail) :] == tail


def _join(left: Window, overlap: list[int], right: Window) -> bool:
    """If the windows agree about the middle third of their overlap, mark where one gives way to the other."""
    head = overlap[: 2 * len(overlap) // 3]
    if not _ends_with(left, overlap) or right.ids[: len(head)] != head:
        return False
    right.first = len(overlap) // 2
    left.last = len(left.ids) - len(overlap) + right.first
    return True
