"""Making the most of a CPU's cores and of its allocator."""

import ctypes
import math
import os
import platform
from pathlib import Path

import psutil
import torch

from hf_clm.speed.speed_up import Setup, SpeedUp, Tuning

# glibc's numbers for two of mallopt's settings.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


class CpuResources(SpeedUp):
    name = "setting up the CPU"

    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        return setup.args.fast and setup.device.is_cpu

    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        _share_cores()
        _keep_freed_memory()
        return tuning

    def label(self, tuning: Tuning, setup: Setup) -> str:
        return ""


def _usable_cores() -> int:
    """Those that this process may run on, or its container's quota if that is lower."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(allowed, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):  # Without a quota, the file is missing or says "max".
        return allowed


def _share_cores() -> None:
    """torchrun gives each of several ranks one thread, whatever the machine has."""
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks_here > 1 and _launcher_set_threads():
        usable = _usable_cores()
        physical = psutil.cpu_count(logical=False) or usable
        torch.set_num_threads(max(1, min(usable, physical) // ranks_here))


def _launcher_set_threads() -> bool:
    """The launcher is our parent. If it was given the variable, then the user has set it."""
    try:
        return "OMP_NUM_THREADS" not in psutil.Process().parent().environ()
    except (psutil.Error, AttributeError):
        return False


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system when freed, so each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
