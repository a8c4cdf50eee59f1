"""Making this process ready to train. Making the arguments does none of this."""

from transformers import TrainingArguments

from hf_clm.backends import backend_for
from hf_clm.backends.backend import Backend
from hf_clm.system import console, internals


def launch(args: TrainingArguments) -> Backend:
    """The backend that the arguments ask for, with all that it needs and the launcher did not set up."""
    backend = backend_for(args)
    backend.prepare_process()
    if idle_gpus := internals.use_one_gpu(args):
        console.note(f"using one of {idle_gpus + 1} GPUs. For all: torchrun --nproc_per_node gpu -m hf_clm.run …")
    return backend
