"""Which checkpoints a mirror keeps, which belong together, and which of two copies of a run has got further."""

from dataclasses import dataclass
from typing import NamedTuple

from hf_clm.checkpoints import catalog, retention
from hf_clm.checkpoints.catalog import Checkpoint
from hf_clm.checkpoints.mirror.index import Index
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.system.run_files import FINAL
from hf_clm.system.types import JsonObject


@dataclass(frozen=True)
class Policy:
    """Every list of checkpoints here has the newest first."""

    limit: int | None = None  # save_total_limit
    rollback_reach: int = 0  # how many steps all rollbacks together may go back
    keeps_branch_point: bool = True  # in a finished run

    def kept(self, checkpoints: list[Checkpoint], record: JsonObject) -> list[Checkpoint]:
        """By the run folder's rules. That folder cannot say, since a new machine fetches only a few checkpoints."""
        current = [each for each in checkpoints if each.sequence not in record.get("abandoned", [])]
        if not current:
            return checkpoints
        if record.get("status") == "finished" and not self.keeps_branch_point:
            current = [each for each in current if not each.is_branch_point]
        return retention.kept(current, current, self.limit, rolls_back=self.rollback_reach > 0)

    def needed_with(self, start: Checkpoint, current: list[Checkpoint]) -> list[Checkpoint]:
        """The others that a run may load after it has gone on from `start`: the best, and those to roll back to."""
        earlier = [each for each in current if each.sequence < start.sequence]
        needed = [start]
        for checkpoint in earlier if self.rollback_reach else []:
            if self.limit is None and needed[-1].step <= start.step - self.rollback_reach:
                break
            needed.append(checkpoint)
        best_steps = {each.manifest.get("best_step") for each in needed}
        return [each for each in earlier if each in needed or each.step in best_steps]


class _Progress(NamedTuple):
    """It compares field by field. Steps alone would not do, since a run may go back."""

    saves: int
    abandoned: int
    step: int
    is_finished: bool


def is_ahead(mirror: Index, folder: RunFolder) -> bool:
    """Whether the mirror holds a later state of the run in this folder."""
    record = folder.read()
    has_final_model = catalog.final_model_problem(folder.path) is None
    here = _progress(catalog.checkpoints(folder.path), record, has_final_model=has_final_model)
    there = _progress(mirror.checkpoints(), mirror.record, has_final_model=FINAL in mirror.facts)
    if here.is_finished and record.get("identity") == mirror.record.get("identity"):
        # A finished run needs no checkpoints, so it may lack them.
        last_step = max(here.step, Checkpoint.at(folder.path).step)
        return there.saves > here.saves and there.step > last_step
    return there > here


def _progress(checkpoints: list[Checkpoint], record: JsonObject, *, has_final_model: bool) -> _Progress:
    abandoned = record.get("abandoned", [])
    current = [each for each in checkpoints if each.sequence not in abandoned]
    return _Progress(
        saves=max([0, *abandoned, *(each.sequence for each in checkpoints)]),
        abandoned=len(abandoned),
        step=current[0].step if current else 0,
        is_finished=has_final_model and record.get("status") == "finished",
    )
