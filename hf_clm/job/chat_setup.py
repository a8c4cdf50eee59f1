"""Making a run's model one that can be talked to."""

from torch import nn

from hf_clm.job.job import Job


def prepare(job: Job, model: nn.Module) -> None:
    """It changes the model's generation config, which every sample, checkpoint and export then has."""
