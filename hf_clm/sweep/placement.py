"""Where trials run: which GPUs each gets, and how many run at a time."""

import os
from dataclasses import dataclass

from hf_clm.config.sweep_options import SweepOptions
from hf_clm.errors import UserError
from hf_clm.system import console, device

_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Slot:
    """Room for one trial at a time."""

    gpus: tuple[str, ...]  # as the user's CUDA_VISIBLE_DEVICES names them; none on a CPU
    processes: int

    @property
    def environment(self) -> dict[str, str]:
        return {_VISIBLE_GPUS: ",".join(self.gpus)} if self.gpus else {}

    def __str__(self) -> str:
        if not self.gpus:
            return "the CPU"
        return f"{'GPU' if len(self.gpus) == 1 else 'GPUs'} {', '.join(self.gpus)}"


def visible_gpus() -> list[str]:
    """The variable may list more than there are, and the driver then takes those before the first that it lacks."""
    count = device.accelerator_count()
    listed = os.environ.get(_VISIBLE_GPUS)
    if listed is None:
        return [str(index) for index in range(count)]
    return [name.strip() for name in listed.split(",")][:count]


def slots(options: SweepOptions, gpus: list[str]) -> list[Slot]:
    """With more trials at a time than there are GPUs for, several share each."""
    processes = options.sweep_processes
    if not gpus:
        return [Slot(gpus=(), processes=processes)] * (options.sweep_parallel or 1)
    if processes > len(gpus):
        raise UserError(
            f"sweep_processes {processes} needs as many GPUs for a trial, and this process sees {len(gpus)}. "
            f"Lower it, or widen {_VISIBLE_GPUS}."
        )
    groups = [tuple(gpus[first : first + processes]) for first in range(0, len(gpus) - processes + 1, processes)]
    if idle := gpus[len(groups) * processes :]:
        console.note(f"sweep_processes {processes} leaves {Slot(tuple(idle), processes)} idle.")
    count = options.sweep_parallel or len(groups)
    return [Slot(gpus=groups[number % len(groups)], processes=processes) for number in range(count)]
