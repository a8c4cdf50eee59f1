"""A corpus that is still being prepared: which shards are missing, and the command that makes them."""

import bisect
import contextlib
import itertools
import json
import os
import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hf_clm.data.prepared import checked_json
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.layout import PLAN
from hf_clm.data.prepared.units import whole_units
from hf_clm.system.types import JsonObject

FOLDER = "_progress"  # It is removed when the corpus is finished.
_LAST_COMMAND = f"{FOLDER}/command.json"
_PLAN_VERSION = 1


class Shard(NamedTuple):
    number: int  # counted from 0
    of: int


class Command(NamedTuple):
    arguments: list[str]  # of `hf-clm prepare`, but for --shard
    shards: int
    directory: str | None = None  # where it was started


def is_begun(folder: CorpusFolder) -> bool:
    return folder.exists(PLAN)


def plan_as_bytes(plan: JsonObject) -> bytes:
    return (json.dumps(checked_json.with_checksum({"format_version": _PLAN_VERSION, **plan})) + "\n").encode()


def read_plan(folder: CorpusFolder) -> JsonObject:
    """data/sharding/plan.py says what it holds."""
    return checked_json.parse(folder.read_bytes(PLAN), folder.label_of(PLAN), _PLAN_VERSION)


def shares(work: Sequence[int], workers: int) -> list[range]:
    """Consecutive units for each worker, of about equal work. A unit goes to the one that its middle falls to."""
    total = sum(work)
    ends = itertools.accumulate(work)
    owners = [(2 * end - own) * workers // (2 * total) for end, own in zip(ends, work, strict=True)]
    firsts = [bisect.bisect_left(owners, worker) for worker in range(workers + 1)]
    return [range(first, end) for first, end in itertools.pairwise(firsts)]


def record_command(folder: CorpusFolder, command: Command) -> None:
    folder.write_bytes(_LAST_COMMAND, json.dumps(command._asdict()).encode())


def describe_missing(folder: CorpusFolder) -> str:
    """In terms of the command that was started last."""
    work = [unit["work"] for unit in read_plan(folder)["units"]]
    return describe(folder, work, whole_units(folder), _last_command(folder))


def describe(folder: CorpusFolder, work: Sequence[int], whole: Collection[int], command: Command) -> str:
    words = shlex.join(["hf-clm", "prepare", *command.arguments])
    if command.directory not in (None, os.getcwd()):
        words = f"cd {shlex.quote(str(command.directory))} && {words}"
    missing = [number for number in range(len(work)) if number not in whole]
    if not missing:
        return f"{folder.label} is incomplete: no shard is missing, but it has not been finished. Run: {words}"
    done = 1 - sum(work[number] for number in missing) / sum(work)
    state = f"{folder.label} is incomplete, with {int(100 * done)}% done"
    if command.shards == 1:
        return f"{state}. Unless it is still being prepared, run: {words}"

    by_shard = enumerate(shares(work, command.shards))
    shards = [shard for shard, units in by_shard if any(number not in whole for number in units)]
    if len(shards) == 1:
        return (
            f"{state}: shard {shards[0]} of {command.shards} is missing. "
            f"Unless it is still running, run: {words} --shard {shards[0]}/{command.shards}"
        )
    return (
        f"{state}: shards {_as_ranges(shards)} of {command.shards} are missing. "
        f"For each I of these that is not still running, run: {words} --shard I/{command.shards}"
    )


def _last_command(folder: CorpusFolder) -> Command:
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
        stored = json.loads(folder.read_bytes(_LAST_COMMAND))
        arguments = [str(word) for word in stored["arguments"]]
        return Command(arguments, shards=max(1, int(stored["shards"])), directory=stored["directory"])
    return Command(["CONFIG", "--to", folder.label], shards=1)


def _as_ranges(numbers: Sequence[int]) -> str:
    """As `sbatch --array` takes them, such as "1,4-7"."""
    ranges = []
    for _, consecutive in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        first, *later = (number for _, number in consecutive)
        ranges.append(f"{first}-{later[-1]}" if later else str(first))
    return ",".join(ranges)
