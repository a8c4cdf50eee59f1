"""Where a long text can be cut without changing its tokens. Such a place is called a seam."""

import re

CONTEXT_CHARACTERS = 48  # how much of the text ahead of a cut is handed on with the text after it
SEAM_SEARCH_CHARACTERS = 4096  # how many characters are searched for a seam

# The best kind of seam comes first.
_SEAMS = (
    re.compile(r"(?<=\w)(?= \w)"),  # before a space between words
    re.compile(r"(?<=\w\n)(?=\w)"),  # after a single line break
    re.compile(r"(?<=[^\W_])(?=[^\w\s'])"),  # between a letter and punctuation
)


def find_seam(text: str, start: int) -> int | None:
    """The best place for a cut within `SEAM_SEARCH_CHARACTERS` characters after `start`."""
    for pattern in _SEAMS:
        if match := pattern.search(text, start, start + SEAM_SEARCH_CHARACTERS):
            return match.start()
    return None


def last_seam(text: str) -> int:
    """A cut near the end of a text that goes on. Where there is no seam, any cut keeps every character."""
    middle = max(1, len(text) // 2)
    near_the_end = max(middle, len(text) - SEAM_SEARCH_CHARACTERS)
    for start in (near_the_end, middle):
        cut = find_seam(text, start)
        if cut is not None:
            return cut
    return max(1, len(text) - 1)
