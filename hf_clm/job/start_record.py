"""What `hf-clm inspect` needs to know of a run beside its settings. run.json holds it, under "started"."""

from pathlib import Path

from hf_clm.job.job import Job
from hf_clm.system.types import JsonObject


def of_job(job: Job) -> JsonObject:
    return {"directory": str(Path.cwd())}
