"""The parts of a step that only move memory, each beside the time that its bytes take at the speed of a plain copy."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import harness
from hf_clm.speed.head_loss import Head
from hf_clm.speed.speed_ups import clipping
from hf_clm.speed.speed_ups.head_kernel import KernelHead
from hf_clm.system.device import expected_device

HARDWARE = expected_device(use_cpu=False)
DEVICE = HARDWARE.place
PARAMETERS, VOCABULARY = 124_000_000, 50_304


def seconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(6):
        started = time.perf_counter()
        work()
        HARDWARE.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def main() -> None:
    weights = [torch.nn.Parameter(torch.randn(PARAMETERS // 100, device=DEVICE)) for _ in range(100)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    source, target = torch.randn(PARAMETERS, device=DEVICE), torch.zeros(PARAMETERS, device=DEVICE)
    bandwidth = 8 * PARAMETERS / seconds(lambda: target.copy_(source))
    ours, stock = (torch.optim.AdamW(weights, fused=True) for _ in range(2))
    half = source.bfloat16()
    head = KernelHead(HARDWARE) if HARDWARE.triton else Head(HARDWARE)
    logits = torch.randn(
        head.chunk_size(VOCABULARY), VOCABULARY, device=DEVICE, dtype=torch.bfloat16 if HARDWARE.triton else None
    )
    targets = torch.zeros(len(logits), dtype=torch.long, device=DEVICE)
    # AdamW reads four arrays and writes three, after one read for the norm.
    parts = [
        ("logits to loss and gradient, one chunk", 2 * logits.nbytes,
         lambda: head.cross_entropy(logits, targets, VOCABULARY, gradient=True)),
        ("AdamW with clipping folded in, 124M", 32 * PARAMETERS,
         lambda: (clipping.clip_in_step(ours, 1.0), ours.step())),
        ("the same as Trainer does it", 32 * PARAMETERS,
         lambda: (torch.nn.utils.clip_grad_norm_(weights, 1.0), stock.step())),
        ("weights to bfloat16, 124M", 6 * PARAMETERS, lambda: half.copy_(source)),
    ]  # fmt: skip
    print(f"{harness.machine()}; a copy moves {bandwidth / 1e9:.0f} GB/s\n")
    rows = [[name, f"{1000 * seconds(work):.1f}", f"{1000 * size / bandwidth:.1f}"] for name, size, work in parts]
    harness.print_table(["Part", "ms", "Floor, ms"], rows)


if __name__ == "__main__":
    main()
