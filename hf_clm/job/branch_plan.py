"""The plan's rows on a branch: where it leaves its trunk, and what it does differently."""

from collections.abc import Iterator

from hf_clm.checkpoints import identity
from hf_clm.checkpoints.branch import Branch
from hf_clm.job.job import Job


def rows(branch: Branch, job: Job) -> Iterator[tuple[str, str]]:
    yield "Branch", f"from {job.args.branch_from}, with its weights and optimizer state after step {branch.step:,}"
    if not branch.record["identity"]:
        yield "Unlike the trunk", "not known, since its checkpoint records no settings"
        return
    changes = branch.changes(job.identity)
    if identity.DATA in changes:  # Its value is a row of digests.
        changes[identity.DATA] = "other training data"
    yield "Unlike the trunk", "; ".join(changes.values()) or "nothing"
