"""What a training source is known by."""

from typing import NamedTuple


class SourceLabel(NamedTuple):
    name: str = ""  # In the logs. Only a mixture's sources have one.
    path: str = ""
    content: str = ""  # Its description in the run's identity, which follows from its tokens alone.
