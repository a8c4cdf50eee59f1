"""Noticing that a file has been edited since some of it was tokenized, even if its size is the same.

Each unit notes a digest of its own share of a file's bytes, so that no worker hashes more than it reads.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import xxhash

from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import PLAN
from hf_clm.data.reading.inputs import FileInput, Input
from hf_clm.data.reading.opening import read_errors_named
from hf_clm.data.sharding.agreement import refusal
from hf_clm.data.sharding.notes import read_notes
from hf_clm.data.sharding.plan import Plan, Share
from hf_clm.system import console

_READ_BYTES = 1 << 20
_MOST_BYTES_COMPARED = 2 << 30


def content_digest(item: Input, share: Share) -> str | None:
    """Only of a local file. The plan knows a data set, and the version of a file at a URL."""
    if not isinstance(item, FileInput) or not isinstance(item.path, Path):
        return None
    start, end = (item.size * number // share.of for number in (share.number, share.number + 1))
    digest = xxhash.xxh3_64()
    with read_errors_named(item.path), item.path.open("rb") as file:
        file.seek(start)
        for block_start in range(start, end, _READ_BYTES):
            digest.update(file.read(min(_READ_BYTES, end - block_start)))
    return digest.hexdigest()


def check_unchanged(
    plan: Plan, inputs: Sequence[Sequence[Input]], whole: Collection[int], folder: CorpusFolder
) -> None:
    """Compare the `whole` units with the files that have been written to since the plan was made.

    The first unit is always compared, which tells older files of the same names and sizes from the right ones.
    """
    if not whole:
        return
    planned_at = folder.modified(PLAN)
    newer = {
        (source, index)
        for source, of_source in enumerate(inputs)
        for index, item in enumerate(of_source)
        if _is_newer(item, planned_at)
    }
    doubtful = [
        number
        for number, unit in enumerate(plan.units)
        if number in whole and any((unit.source, index) in newer for index in unit.inputs)
    ]
    step = 1 + sum(plan.units[number].work for number in doubtful) // _MOST_BYTES_COMPARED
    if step > 1:
        console.note(f"some files are newer than {folder.label}. A sample of them is compared with what it holds.")

    first = min(whole)
    for number in sorted({first, *doubtful[::step]}):
        source = plan.units[number].source
        notes = read_notes(folder, number, plan.digest)
        for stretch in notes.stretches if notes else []:
            item = inputs[source][stretch.input]
            is_compared = stretch.content and (number == first or (source, stretch.input) in newer)
            if is_compared and content_digest(item, plan.share_of(number)) not in (None, stretch.content):
                raise refusal(folder, f"{item.label} has changed since it was tokenized")


def _is_newer(item: Input, time: float) -> bool:
    if not isinstance(item, FileInput) or not isinstance(item.path, Path):
        return False
    with read_errors_named(item.path):
        return item.path.stat().st_mtime >= time
