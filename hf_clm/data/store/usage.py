"""Which entries of the cache are in use, and when each was last used."""

from pathlib import Path


def hold(cache: Path, entry: Path) -> None:
    """Keep `hf-clm cache` from removing the folder `entry` while this process lives. Call it before reading there."""
