"""How many cores this process may use, which on a shared machine is fewer than it has."""

import os


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Not every cluster binds a job to the cores that it grants.
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or ""
    return min(cores, int(granted)) if granted.isdecimal() and int(granted) else cores
