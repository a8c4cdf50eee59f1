"""What `hf-clm check --measure` prints."""

import dataclasses
from collections.abc import Callable, Iterator

from hf_clm.job.measurement import Measurement, Timing
from hf_clm.system import console, disk


def show(measured: Measurement, estimated_bytes: float, *, has_dropout: bool) -> None:
    devices = measured.device
    if measured.processes > 1:
        devices = f"{measured.processes} × {devices}"
    timed_steps = console.plural(measured.steps - measured.warm_up_steps, "step")
    title = f"Measured on {devices}, over {timed_steps} after {measured.warm_up_steps} of warm-up"
    console.table(title, _rows(measured, estimated_bytes, has_dropout=has_dropout))


def as_json(measured: Measurement, estimated_bytes: float) -> str:
    derived = {
        "estimated_memory_bytes": round(estimated_bytes),
        "speed_up": measured.speed_ratio,
        "largest_loss_difference": measured.largest_loss_difference,
    }
    return disk.to_json({**dataclasses.asdict(measured), **derived})


def _rows(measured: Measurement, estimated_bytes: float, *, has_dropout: bool) -> Iterator[tuple[str, str]]:
    def columns(cell: Callable[[Timing], str], remark: str = "") -> str:
        plain_cell = cell(measured.plain) if measured.plain else ""
        return f"{cell(measured.tuned):<12}{plain_cell:<14}{remark}".rstrip()

    if measured.plain:
        speed_remark = f"{measured.speed_ratio:.2f} × as fast"
        loss_remark = f"the losses differ by at most {measured.largest_loss_difference:.2g} in any step"
        if has_dropout:
            loss_remark += ", with dropout on"
    else:
        speed_remark = "it ran out of memory"
        loss_remark = ""
    peak_source = "its best matmul just now" if measured.peak_flops_measured else "its half-precision peak"
    mfu_remark = f"of {_flops(measured.peak_flops)}, {peak_source}"
    memory_remark = f"the estimate for the tuned path was {console.size(estimated_bytes)}"
    length_remark = f"for {console.plural(measured.run_steps, 'step')}, without evaluating and saving"

    yield "", f"{'tuned':<12}--fast false"
    yield "Tokens a second", columns(lambda timing: f"{timing.tokens_per_second:,.0f}", speed_remark)
    yield "MFU", columns(lambda timing: f"{timing.mfu:.0%}", mfu_remark)
    yield "Peak memory", columns(lambda timing: console.size(timing.peak_memory_bytes), memory_remark)
    yield "To the first step", columns(lambda timing: console.duration(timing.seconds_to_first_step))
    yield "Expected length", columns(lambda timing: console.duration(timing.expected_seconds), length_remark)
    yield "Last loss", columns(lambda timing: f"{timing.losses[-1]:.4f}", loss_remark)
    yield "Speed-ups used", ", ".join(measured.tuned.parts_that_ran) or "none"
    if measured.tuned.parts_that_did_not_run:
        yield "Did not run", ", ".join(measured.tuned.parts_that_did_not_run)


def _flops(per_second: float) -> str:
    if per_second >= 1e13:
        return f"{per_second / 1e12:,.0f} TFLOP/s"
    return f"{per_second / 1e9:,.0f} GFLOP/s"
