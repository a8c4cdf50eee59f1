"""Which checkpoints go. Pruning and rollback both remove through `_remove`, and so share one rule for what stays."""

from collections.abc import Iterable

from hf_clm.checkpoints import catalog
from hf_clm.checkpoints.catalog import REQUESTED, Checkpoint
from hf_clm.checkpoints.run_folder import RunFolder

_AUTOMATIC_KEPT = 2


def must_stay(line: list[Checkpoint]) -> list[Checkpoint]:
    """Of the run's checkpoints, newest first: the newest, the newest that can be continued, and the best model of each.

    RunFolder adds the checkpoint that resume_from_checkpoint names, since it never removes an input.
    """
    ends = [*line[:1], *[checkpoint for checkpoint in line if checkpoint.resumable][:1]]
    return [*ends, *_best_of(ends, line)]


def _best_of(checkpoints: list[Checkpoint], line: list[Checkpoint]) -> list[Checkpoint]:
    steps = {checkpoint.manifest.get("best_step") for checkpoint in checkpoints}
    return [checkpoint for checkpoint in line if checkpoint.step in steps]


def prune(folder: RunFolder, limit: int | None, rolls_back: bool) -> None:
    """Those that the user asked for obey `limit` alone, and ours make room for them.

    One that has lost its manifest is left for the user to judge.
    """
    known = [checkpoint for checkpoint in catalog.checkpoints(folder.path) if checkpoint.manifest]
    needed = must_stay(_line(folder))
    requested = [c for c in known if c.manifest.get("kind") == REQUESTED]
    automatic = [c for c in known if c not in requested][:_AUTOMATIC_KEPT]
    if limit:
        first = [c for c in requested if c in needed]
        requested = [*first, *(c for c in requested if c not in first)][: max(limit, len(first))]
        automatic = automatic[: max(0, limit - len(requested))]
    kept = [*requested, *automatic]
    if rolls_back:  # to any of these, which then needs the best model of its own time
        kept += _best_of(kept, known)
    _remove(folder, [checkpoint for checkpoint in known if checkpoint not in kept])


def rollback_target(folder: RunFolder, first_bad_step: int) -> Checkpoint | None:
    """The newest whole checkpoint before this step. Where all are later, the oldest: a run is never left without."""
    line = _line(folder)
    earlier = [checkpoint for checkpoint in line if checkpoint.step < first_bad_step]
    later = [checkpoint for checkpoint in line if checkpoint not in earlier]
    return catalog.newest_whole([*earlier, *reversed(later)], warnings=[])


def roll_back(folder: RunFolder, step: int, **changes: object) -> None:
    """Go back to `step`. One write both makes the `changes` to run.json and gives up the later checkpoints."""
    later = [checkpoint for checkpoint in _line(folder) if checkpoint.step > step]
    given_up = [checkpoint.sequence for checkpoint in later]
    folder.update(abandoned=[*folder.read().get("abandoned", []), *given_up], rolled_back=given_up, **changes)
    _remove(folder, later)


def finish_removals(folder: RunFolder, start: Checkpoint | None, limit: int | None, rolls_back: bool) -> None:
    """Remove what a killed rollback or pruning has left, since a later rollback depends on which checkpoints exist.

    `start` is the checkpoint that the run goes on from, and so is known to be whole.
    """
    record, line = folder.read(), _line(folder)
    left_behind = [checkpoint for checkpoint in catalog.checkpoints(folder.path) if checkpoint not in line]
    _remove(folder, [checkpoint for checkpoint in left_behind if checkpoint.sequence in record.get("rolled_back", [])])
    found = catalog.checkpoints(folder.path)
    # Pruning trusts the newest, so it waits if that one was passed over.
    if start and found and found[0].path.resolve() == start.path.resolve():
        prune(folder, limit, rolls_back)


def _line(folder: RunFolder) -> list[Checkpoint]:
    return [checkpoint for checkpoint in catalog.current(folder.path, folder.read()) if checkpoint.manifest]


def _remove(folder: RunFolder, checkpoints: Iterable[Checkpoint]) -> None:
    needed = must_stay(_line(folder))
    for checkpoint in checkpoints:
        if checkpoint not in needed:
            folder.remove(checkpoint.path.name)
