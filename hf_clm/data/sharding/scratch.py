"""A local folder in which a worker writes each file before it uploads it."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from hf_clm.data.store import usage
from hf_clm.data.store.location import writing_to

_KIND = "uploads-v1"


@contextlib.contextmanager
def scratch_folder(cache: Path) -> Iterator[Path]:
    """Making one removes those that killed workers have left."""
    cache = cache.absolute()
    folder = cache / _KIND / uuid.uuid4().hex
    usage.hold(cache, folder, used_for="files of a prepared corpus, on their way to a URL")
    with contextlib.suppress(OSError), usage.gate(cache):
        for left in set((cache / _KIND).glob("?" * len(folder.name))) - usage.users(cache).keys():
            _remove(cache, left)
    with writing_to(cache):
        folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        _remove(cache, folder)


def _remove(cache: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    usage.forget(cache, folder)
