"""The plan's rows on a branch: where it leaves its trunk, and what it does differently."""

from collections.abc import Iterator

from hf_clm.checkpoints import identity
from hf_clm.checkpoints.branch import Branch
from hf_clm.job.job import Job


def rows(branch: Branch, job: Job) -> Iterator[tuple[str, str]]:
    yield "Branch", f"from {job.args.branch_from}, with its weights and optimizer state after step {branch.step:,}"
    yield "Unlike the trunk", _changes(branch, job)
    yield "Its data", "\n".join(job.workload.branch_notes)


def _changes(branch: Branch, job: Job) -> str:
    if not branch.record["identity"]:
        return "not known, since its checkpoint records no settings"
    changes = branch.changes(job.identity)
    if identity.DATA in changes:  # Its value is a row of digests.
        changes[identity.DATA] = "other training data"
    return "\n".join(changes.values()) or "nothing"
