"""Noticing that a file has been edited since some of it was tokenized, even if its size is the same.

Each unit notes a digest of its own share of a file's bytes, so that no worker hashes more than it reads.
"""

from collections.abc import Collection, Sequence

import xxhash

from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import PLAN
from hf_clm.data.prepared.units import unit_notes
from hf_clm.data.reading.inputs import FileInput, Input
from hf_clm.data.reading.opening import read_errors_named
from hf_clm.data.sharding.agreement import refusal
from hf_clm.data.sharding.notes import StretchNotes, UnitNotes
from hf_clm.data.sharding.plan import Plan, Share
from hf_clm.system import console, urls

_READ_BYTES = 1 << 20
_MOST_BYTES_COMPARED = 2 << 30
_REMOTE_UNITS_COMPARED = 8  # The worker that finishes compares them all.
_REMOTE = "remote-"


def content_digest(item: Input, share: Share) -> str:
    """Object storage tells a file's version without reading it. A data set is known by the plan."""
    if not isinstance(item, FileInput):
        return ""
    if isinstance(item.path, urls.RemotePath):
        return _REMOTE + item.sampled_digest()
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
    numbers = sorted(whole)
    planned_at = folder.modified(PLAN)
    files = {number: [inputs[plan.units[number].source][i] for i in plan.units[number].inputs] for number in numbers}
    newer = [number for number in numbers if any(_is_newer(item, planned_at) for item in files[number])]
    remote = [number for number in numbers if any(map(is_remote, files[number]))]

    step = 1 + sum(plan.units[number].work for number in newer) // _MOST_BYTES_COMPARED
    if step > 1:
        console.note(f"some files are newer than {folder.label}. A sample of them is compared with what it holds.")
    for number in sorted({*numbers[:1], *newer[::step], *remote[:: 1 + len(remote) // _REMOTE_UNITS_COMPARED]}):
        stretches = UnitNotes.from_json(unit_notes(folder, number)).stretches
        for item, stretch in zip(files[number], stretches, strict=True):
            if number == numbers[0] or is_remote(item) or _is_newer(item, planned_at):
                check_stretch(item, plan.share_of(number), stretch, folder)


def check_stretch(item: Input, share: Share, stretch: StretchNotes, folder: CorpusFolder) -> None:
    # One worker may have a local copy of what another reads at a URL.
    can_be_compared = is_remote(item) == stretch.content.startswith(_REMOTE)
    if can_be_compared and content_digest(item, share) != stretch.content:
        raise refusal(folder, f"{item.label} has changed since it was tokenized")


def is_remote(item: Input) -> bool:
    return isinstance(item, FileInput) and isinstance(item.path, urls.RemotePath)


def _is_newer(item: Input, time: float) -> bool:
    if not isinstance(item, FileInput) or isinstance(item.path, urls.RemotePath):
        return False
    with read_errors_named(item.path):
        return item.path.stat().st_mtime >= time
