"""The keys that only `hf-clm sweep` takes. No trial sees them."""

from dataclasses import dataclass

from hf_clm.config.option import option, options_of


@dataclass
class SweepOptions:
    sweep: dict | None = option(None, "The keys to vary, each with a list of values or a range {min, max, log, step}.")
    sweep_trials: int | None = option(
        None, "Have Optuna choose this many trials. Default: 20 with a range, else the whole grid.", at_least=1
    )
    sweep_pruning: bool | None = option(
        None, "End a trial that does worse than the median of the finished ones. Default: on, but for a grid."
    )
    sweep_processes: int = option(1, "The processes of each trial, and so its GPUs.", at_least=1)
    sweep_parallel: int | None = option(
        None, "Trials at a time. Default: as many as have GPUs of their own, and 1 on a CPU.", at_least=1
    )


SWEEP_OPTIONS = options_of(SweepOptions, "sweep")


def is_sweep_key(key: str) -> bool:
    """`sweep.learning_rate` is one too."""
    return key.partition(".")[0] in SWEEP_OPTIONS
