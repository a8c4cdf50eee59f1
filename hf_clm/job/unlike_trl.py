"""The plan's rows on how a run differs from the one that `trl sft` would make of the same settings."""

from collections.abc import Iterator

from hf_clm.job.job import Job


def rows(job: Job) -> Iterator[tuple[str, str]]:
    yield from ()
