"""Making this process ready to train. Making the arguments does none of this."""

from hf_clm.backends import backend_for
from hf_clm.backends.backend import Backend
from hf_clm.config import accelerate_launch, launcher_notices
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.errors import raise_all
from hf_clm.system import console, internals


def launch(args: ClmTrainingArguments) -> Backend:
    """The backend that the arguments ask for, with all that it needs and the launcher did not set up."""
    raise_all(list(accelerate_launch.problems()))
    backend = backend_for(args)
    backend.prepare_process()
    for notice in launcher_notices.notices(args):
        console.note(notice)
    if idle_gpus := internals.use_one_gpu(args):
        console.note(f"using one of {idle_gpus + 1} GPUs. For all: torchrun --nproc_per_node gpu -m hf_clm.run …")
    return backend
