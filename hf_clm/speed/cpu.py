"""Making the most of a CPU: its cores, its allocator and its fastest matmul."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SMALL_LAYER = 1 << 16  # weights; below this the call costs more than the matmul


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(allowed, -(-int(quota) // int(period))))
    except (OSError, ValueError):
        return allowed


def share_cores() -> None:
    """torchrun gives each of several ranks one thread, whatever the machine has."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks > 1 and _launcher_set_threads():
        torch.set_num_threads(max(1, min(cores(), psutil.cpu_count(logical=False) or cores()) // ranks))


def _launcher_set_threads() -> bool:
    try:
        return "OMP_NUM_THREADS" not in psutil.Process().parent().environ()
    except (psutil.Error, AttributeError):
        return False


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system when freed, so each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@cache
def onednn_is_faster() -> bool:
    """torch.mm calls MKL, which leaves AVX-512 unused on AMD. A rule and not a timing, so that runs repeat exactly."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    cpuinfo = Path("/proc/cpuinfo")
    amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()[:1000]
    return amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _image(rows: Tensor) -> Tensor:
    return rows.view(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(image.shape[2], -1)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear as a 1×1 convolution, torch's public way to oneDNN in float32 for backward too."""
    image = _image(inputs.reshape(-1, inputs.shape[-1]).contiguous())
    return _rows(F.conv2d(image, weight[:, :, None, None], bias)).view(*inputs.shape[:-1], -1)


def onednn_input_gradient(inputs: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
    return _rows(conv2d_input(_image(inputs).shape, weight[:, :, None, None], _image(gradient)))


def onednn_weight_gradient(inputs: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
    return conv2d_weight(_image(inputs), (*weight.shape, 1, 1), _image(gradient)).reshape(weight.shape)


def onednn_forwards(model: nn.Module) -> Iterator[tuple[nn.Module, Callable[..., Tensor]]]:
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.in_features * layer.out_features >= _SMALL_LAYER:
            yield layer, partial(_forward, layer)


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return (onednn_linear if inputs.numel() else F.linear)(inputs, layer.weight, layer.bias)
