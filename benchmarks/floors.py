"""The work in a step that only moves memory, beside the time that its bytes take at the speed of a plain copy."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks import harness
from hf_clm.optim import clipping
from hf_clm.speed.head_loss import Head
from hf_clm.speed.speed_ups.head_kernel import KernelHead
from hf_clm.system.device import expected_device

DEVICE = expected_device(use_cpu=False)
PARAMETERS = 124_000_000
VOCABULARY = 50_304


class Operation(NamedTuple):
    title: str
    bytes_moved: int
    run: Callable[[], object]


def _seconds(run: Callable[[], object]) -> float:
    """The median of five, after one to warm up."""
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        run()
        DEVICE.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def _copy(title: str, dtype: torch.dtype) -> Operation:
    source = torch.randn(PARAMETERS, device=DEVICE.place)
    target = torch.zeros_like(source, dtype=dtype)
    return Operation(title, source.nbytes + target.nbytes, lambda: target.copy_(source))


def _cross_entropy() -> Operation:
    head = KernelHead(DEVICE) if DEVICE.triton else Head(DEVICE)
    dtype = torch.bfloat16 if DEVICE.triton else torch.float32
    logits = torch.randn(head.chunk_size(VOCABULARY), VOCABULARY, device=DEVICE.place, dtype=dtype)
    targets = torch.zeros(len(logits), dtype=torch.long, device=DEVICE.place)
    return Operation(
        "logits to loss and gradient, one chunk",
        2 * logits.nbytes,
        lambda: head.cross_entropy(logits, targets, VOCABULARY, gradient=True),
    )


def _optimizer_steps() -> list[Operation]:
    weights = [torch.nn.Parameter(torch.randn(PARAMETERS // 100, device=DEVICE.place)) for _ in range(100)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    ours = torch.optim.AdamW(weights, fused=True)
    stock = torch.optim.AdamW(weights, fused=True)

    def clip_in_step() -> None:
        clipping.clip_in_step(ours, max_norm=1.0)
        ours.step()

    def clip_and_then_step() -> None:
        torch.nn.utils.clip_grad_norm_(weights, max_norm=1.0)
        stock.step()

    # The norm reads one array of float32, and then AdamW reads four and writes three.
    bytes_moved = 8 * 4 * PARAMETERS
    return [
        Operation("AdamW with clipping folded in, 124M", bytes_moved, clip_in_step),
        Operation("the same as Trainer does it", bytes_moved, clip_and_then_step),
    ]


def main() -> None:
    copy = _copy("a plain copy", torch.float32)
    bytes_per_second = copy.bytes_moved / _seconds(copy.run)
    print(f"{harness.machine()}; a copy moves {bytes_per_second / 1e9:.0f} GB/s\n")
    rows = []
    for operation in (_cross_entropy(), *_optimizer_steps(), _copy("weights to bfloat16, 124M", torch.bfloat16)):
        floor = operation.bytes_moved / bytes_per_second
        rows.append([operation.title, f"{1000 * _seconds(operation.run):.1f}", f"{1000 * floor:.1f}"])
    harness.print_table(["Work", "ms", "Floor, ms"], rows)


if __name__ == "__main__":
    main()
