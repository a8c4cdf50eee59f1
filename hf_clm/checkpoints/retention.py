"""Which checkpoints go. Pruning and rollback both remove through `_remove`, and so share one rule for what stays.

Every list of checkpoints here has the newest first. One that has lost its manifest is left for the user to judge.
"""

from collections.abc import Iterable

from hf_clm.checkpoints import catalog
from hf_clm.checkpoints.catalog import REQUESTED, Checkpoint
from hf_clm.checkpoints.run_folder import RunFolder

_AUTOMATIC_KEPT = 2


def prune(folder: RunFolder, limit: int | None, *, rolls_back: bool) -> None:
    checkpoints = _with_manifest(catalog.checkpoints(folder.path))
    staying = kept(checkpoints, _current(folder), limit, rolls_back=rolls_back)
    _remove(folder, [checkpoint for checkpoint in checkpoints if checkpoint not in staying])


def kept(
    checkpoints: list[Checkpoint], current: list[Checkpoint], limit: int | None, *, rolls_back: bool
) -> list[Checkpoint]:
    """The checkpoints that the user asked for obey `limit` alone, and the automatic ones make room for them.

    `current` are those that the run has not abandoned.
    """
    indispensable = _indispensable(current)
    requested = [checkpoint for checkpoint in checkpoints if checkpoint.manifest.get("kind") == REQUESTED]
    automatic = [checkpoint for checkpoint in checkpoints if checkpoint not in requested]

    if limit:
        staying = [checkpoint for checkpoint in requested if checkpoint in indispensable]
        candidates = [checkpoint for checkpoint in requested if checkpoint not in indispensable]
        candidates += automatic[:_AUTOMATIC_KEPT]
        room = max(0, limit - len(staying))
        staying += candidates[:room]
    else:
        staying = requested + automatic[:_AUTOMATIC_KEPT]

    if rolls_back:
        # A rollback may return to any kept checkpoint, and the run then needs the best model of that time.
        staying += _best_models_of(staying, among=checkpoints)
    return staying + [checkpoint for checkpoint in indispensable if checkpoint not in staying]


def rollback_target(folder: RunFolder, first_bad_step: int) -> Checkpoint | None:
    """The newest whole checkpoint before this step. Where all are later, it is the oldest whole one."""
    current = _current(folder)
    earlier = [checkpoint for checkpoint in current if checkpoint.step < first_bad_step]
    later = [checkpoint for checkpoint in current if checkpoint.step >= first_bad_step]
    return catalog.newest_whole([*earlier, *reversed(later)]).checkpoint


def roll_back(folder: RunFolder, step: int, **changes: object) -> None:
    """Go back to `step`. One write both makes the `changes` to run.json and abandons the later checkpoints."""
    later = [checkpoint for checkpoint in _current(folder) if checkpoint.step > step]
    newly_abandoned = [checkpoint.sequence for checkpoint in later]
    all_abandoned = [*folder.read().get("abandoned", []), *newly_abandoned]
    folder.update(abandoned=all_abandoned, rolled_back=newly_abandoned, **changes)
    _remove(folder, later)


def finish_removals(folder: RunFolder, start: Checkpoint | None, *, limit: int | None, rolls_back: bool) -> None:
    """Remove what a killed rollback or pruning has left, since a later rollback depends on which checkpoints exist.

    `start` is the checkpoint that the run goes on from, and so is known to be whole.
    """
    rolled_back = folder.read().get("rolled_back", [])
    current = _current(folder)
    abandoned = [checkpoint for checkpoint in catalog.checkpoints(folder.path) if checkpoint not in current]
    _remove(folder, [checkpoint for checkpoint in abandoned if checkpoint.sequence in rolled_back])

    # Pruning trusts that the newest checkpoint is whole, so it waits if the run starts from another.
    remaining = catalog.checkpoints(folder.path)
    if start and remaining and remaining[0].path.resolve() == start.path.resolve():
        prune(folder, limit, rolls_back=rolls_back)


def _remove(folder: RunFolder, checkpoints: Iterable[Checkpoint]) -> None:
    indispensable = _indispensable(_current(folder))
    for checkpoint in checkpoints:
        if checkpoint not in indispensable:
            folder.remove(checkpoint.path.name)


def _indispensable(current: list[Checkpoint]) -> list[Checkpoint]:
    """The newest checkpoint, the newest that can be continued, and the best model of each.

    The checkpoint that resume_from_checkpoint names stays too, because RunFolder never removes an input.
    """
    resumable = [checkpoint for checkpoint in current if checkpoint.resumable]
    newest = current[:1] + resumable[:1]
    return newest + _best_models_of(newest, among=current)


def _best_models_of(checkpoints: list[Checkpoint], among: list[Checkpoint]) -> list[Checkpoint]:
    """Each checkpoint's manifest names the step that had scored best when it was saved."""
    best_steps = {checkpoint.manifest.get("best_step") for checkpoint in checkpoints}
    return [checkpoint for checkpoint in among if checkpoint.step in best_steps]


def _current(folder: RunFolder) -> list[Checkpoint]:
    """The checkpoints that the run has not abandoned."""
    return _with_manifest(catalog.current(folder.path, folder.read()))


def _with_manifest(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    return [checkpoint for checkpoint in checkpoints if checkpoint.manifest]
