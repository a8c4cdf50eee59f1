"""Where a long text can be cut without changing its tokens."""

import re

CONTEXT = 48
# Best first: before a space between words, after a single line break, between a letter and punctuation.
_SEAMS = [re.compile(pattern) for pattern in (r"(?<=\w)(?= \w)", r"(?<=\w\n)(?=\w)", r"(?<=[^\W_])(?=[^\w\s'])")]
REACH = 4096


def seam(text: str, start: int) -> int | None:
    """The best place for a cut within a few thousand characters after `start`."""
    for pattern in _SEAMS:
        if match := pattern.search(text, start, start + REACH):
            return match.start()
    return None


def last_seam(text: str) -> int:
    """A cut near the end of a text that goes on. Where there is no seam, any cut keeps every character."""
    middle = max(1, len(text) // 2)
    return seam(text, max(middle, len(text) - REACH)) or seam(text, middle) or max(1, len(text) - 1)
