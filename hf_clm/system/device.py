"""What the device can do. No other file asks which kind it is.

A Device's fields are decisions, and its methods act on `place`, where the tensors lie. The two are kept apart so that
a test can give tensors on a CPU the decisions of an H100.
"""

import ctypes
import importlib.util
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import Tensor

# Dense half-precision FLOP/s, from the makers' data sheets. The first entry that a device's name contains counts.
_PEAK_FLOPS = {
    "B200": 2250e12, "H200 NVL": 835e12, "H100 NVL": 835e12, "H100 PCIe": 756e12, "H200": 989e12, "H100": 989e12,
    "A100": 312e12, "L40S": 362e12, "L40": 181e12, "L4": 121e12, "RTX 4090": 165e12, "V100": 125e12, "Tesla T4": 65e12,
}  # fmt: skip
_OUT_OF_MEMORY = ("can't allocate memory", "MPS backend out of memory")  # these two raise a plain RuntimeError
_CUDA_CONTEXT_BYTES = 2**30


@dataclass(frozen=True)
class Device:
    place: torch.device
    kind: str  # torch's name for it, to show and to record
    name: str
    is_cpu: bool = False  # any other device works through a queue, so reading a value from it makes the host wait
    bf16: bool = False  # bfloat16 is fast enough to be the default
    fp16: bool = True  # accelerate autocasts to float16 and scales the loss
    fp16_is_fast: bool = False
    fp8: bool = False
    float64: bool = True
    triton: bool = False  # which the head's kernel and fast compiled code need
    flex_attention: bool = False
    graphs: bool = False
    onednn: bool = False  # oneDNN's matmul is faster than torch's default
    fused_adam_scales: bool = False  # fused AdamW obeys `grad_scale` and `found_inf`
    merges_passes: bool = False  # larger passes are faster, and the memory is the run's alone
    peak_flops: float | None = None
    memory: float | None = None  # bytes; None is whatever `place` has

    # Types

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.float64 if self.float64 else torch.float32

    def autocast(self, dtype: torch.dtype | None) -> torch.autocast:
        """None turns it off."""
        return torch.autocast(self.place.type, dtype, enabled=dtype is not None)

    def autocast_dtype(self) -> torch.dtype | None:
        """The type that autocast now computes in, if it is on."""
        return torch.get_autocast_dtype(self.place.type) if torch.is_autocast_enabled(self.place.type) else None

    def uses_tf32(self) -> bool:
        return self.place.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"

    @contextmanager
    def without_tf32(self) -> Iterator[None]:
        was_on = self.uses_tf32()
        if was_on:
            torch.backends.cuda.matmul.fp32_precision = "ieee"
        try:
            yield
        finally:
            if was_on:
                torch.backends.cuda.matmul.fp32_precision = "tf32"

    def float32_product(self, left: Tensor, right: Tensor) -> Tensor:
        """The product of two half-precision matrices, unrounded where the device can give it so."""
        if self.place.type == "cuda":
            return torch.mm(left, right, out_dtype=torch.float32)
        return (left @ right).float()

    # The queue

    def send(self, tensor: Tensor) -> Tensor:
        """Copy from the host. From pageable memory that would wait for a GPU."""
        if self.place.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(self.place, non_blocking=True)
        return tensor.to(self.place)

    @property
    def pins_memory(self) -> bool:
        return self.place.type == "cuda"

    def synchronize(self) -> None:
        if self.place.type != "cpu":
            torch.accelerator.synchronize(self.place)

    # Random numbers

    def forked_random_state(self) -> AbstractContextManager[None]:
        if self.place.type == "cpu":
            return torch.random.fork_rng([])
        return torch.random.fork_rng([self.place], device_type=self.place.type)

    def seed(self, seed: int) -> None:
        """Seed the host and this device. torch.manual_seed would also seed the other ranks' GPUs."""
        torch.random.default_generator.manual_seed(seed)
        if self.place.type != "cpu":
            torch.get_device_module(self.place).manual_seed(seed)

    def random_state(self, distributed: bool) -> dict[str, Tensor | list[Tensor]]:
        """What a checkpoint holds beside the host's state. Trainer expects CUDA's wherever there is a GPU."""
        if torch.cuda.is_available():
            return {"cuda": torch.cuda.get_rng_state_all() if distributed else torch.cuda.get_rng_state()}
        if self.place.type == "mps":
            return {"mps": torch.mps.get_rng_state()}
        return {}

    def restore_random_state(self, saved: dict[str, Tensor]) -> None:
        """The part that Trainer does not restore."""
        if self.place.type == "mps" and "mps" in saved:
            torch.mps.set_rng_state(saved["mps"])

    # Memory

    def capacity(self, processes_here: int = 1) -> float | None:
        """The bytes that one process may use."""
        if self.memory is not None:
            return self.memory
        if self.place.type == "cuda":
            return torch.cuda.mem_get_info(self.place)[0] + torch.cuda.memory_reserved(self.place)
        if self.place.type == "mps":
            return torch.mps.recommended_max_memory()
        if self.place.type != "cpu":
            return None
        limit = Path("/sys/fs/cgroup/memory.max")
        allowed = limit.read_text().strip() if limit.exists() else ""
        return min(psutil.virtual_memory().total, int(allowed) if allowed.isdigit() else 2**62) / processes_here

    def memory_in_use(self) -> int:
        """The bytes that this process holds now, with its allocator's spare blocks."""
        if self.place.type == "cpu":
            return psutil.Process().memory_info().rss
        if self.place.type == "mps":
            return torch.mps.driver_allocated_memory()
        return torch.accelerator.memory_reserved(self.place) + _CUDA_CONTEXT_BYTES

    def runtime_memory(self, loaded_bytes: float) -> float:
        """The bytes that go to anything but the run's tensors, of which `loaded_bytes` exist already."""
        return max(0, self.memory_in_use() - loaded_bytes) if self.is_cpu else _CUDA_CONTEXT_BYTES

    def release_memory(self) -> None:
        """Give the allocator's spare blocks back."""
        if self.place.type != "cpu":
            torch.get_device_module(self.place).empty_cache()
        elif platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def expected_device(use_cpu: bool) -> Device:
    """The device that Trainer will choose, for decisions that come before its arguments exist."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if use_cpu or accelerator is None:
        return device_at(torch.device("cpu"))
    index = max(0, int(os.environ.get("LOCAL_RANK", 0))) % torch.accelerator.device_count()
    return device_at(torch.device(accelerator.type, index))


def device_at(place: torch.device) -> Device:
    return describe(torch.device("cpu") if place.type == "cpu" else place)


@cache
def describe(place: torch.device) -> Device:
    if place.type == "cpu":
        return cpu()
    if place.type == "cuda":
        return nvidia(place, torch.cuda.get_device_name(place), torch.cuda.get_device_capability(place))
    if place.type == "mps":
        return apple(place, torch.__version__)
    return Device(place, place.type, place.type)


def cpu() -> Device:
    # torch.mm calls MKL, which leaves AVX-512 unused on AMD. A rule and not a timing, so that runs repeat exactly.
    cpuinfo = Path("/proc/cpuinfo")
    amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()[:1000]
    both_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    onednn = amd and both_libraries and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return Device(torch.device("cpu"), "cpu", "CPU", is_cpu=True, fp16=False, onednn=onednn, fused_adam_scales=True)


def nvidia(place: torch.device, name: str, capability: tuple[int, int]) -> Device:
    triton = capability >= (7, 0) and importlib.util.find_spec("triton") is not None
    return Device(
        place,
        "cuda",
        name,
        bf16=capability >= (8, 0),
        fp16_is_fast=capability >= (7, 0),
        fp8=capability >= (8, 9),
        triton=triton,
        flex_attention=triton and capability >= (8, 0),
        graphs=True,
        fused_adam_scales=True,
        merges_passes=True,
        peak_flops=next((peak for known, peak in _PEAK_FLOPS.items() if known in name), None),
    )


def apple(place: torch.device, torch_version: str) -> Device:
    version = tuple(int(number) for number in torch_version.split(".")[:2])
    return Device(place, "mps", "Apple GPU", float64=False, fused_adam_scales=version >= (2, 13))
