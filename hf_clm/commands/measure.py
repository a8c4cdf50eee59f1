"""What `hf-clm check --measure` prints."""

import dataclasses
from collections.abc import Callable, Iterator

from hf_clm.job.measurement import Measurement, Timing
from hf_clm.system import console, disk


def show(found: Measurement, estimated_bytes: float, has_dropout: bool) -> None:
    processes = f"{found.processes} × " if found.processes > 1 else ""
    timed = console.plural(found.steps - found.warm_up_steps, "step")
    title = f"Measured on {processes}{found.device}, over {timed} after {found.warm_up_steps} of warm-up"
    console.table(title, _rows(found, estimated_bytes, has_dropout))


def as_json(found: Measurement, estimated_bytes: float) -> str:
    derived = {
        "estimated_memory_bytes": round(estimated_bytes),
        "speed_up": _speed_up(found),
        "largest_loss_difference": _loss_difference(found),
    }
    return disk.to_json({**dataclasses.asdict(found), **derived})


def _speed_up(found: Measurement) -> float | None:
    return found.tuned.tokens_per_second / found.plain.tokens_per_second if found.plain else None


def _loss_difference(found: Measurement) -> float | None:
    if found.plain is None:
        return None
    return max(abs(ours - theirs) for ours, theirs in zip(found.tuned.losses, found.plain.losses, strict=True))


def _rows(found: Measurement, estimated_bytes: float, has_dropout: bool) -> Iterator[tuple[str, str]]:
    def both(text: Callable[[Timing], str], remark: str = "") -> str:
        return f"{text(found.tuned):<12}{text(found.plain) if found.plain else '':<14}{remark}".rstrip()

    peak = (
        f"{found.peak_flops / 1e12:,.0f} TFLOP/s"
        if found.peak_flops >= 1e13
        else f"{found.peak_flops / 1e9:,.0f} GFLOP/s"
    )
    source = "its best matmul just now" if found.peak_flops_measured else "its half-precision peak"
    gain = f"{_speed_up(found):.2f} × as fast" if found.plain else "it ran out of memory"
    yield "", f"{'tuned':<12}--fast false"
    yield "Tokens a second", both(lambda path: f"{path.tokens_per_second:,.0f}", gain)
    yield "MFU", both(lambda path: f"{path.mfu:.0%}", f"of {peak}, {source}")
    estimate = f"the estimate for the tuned path was {console.size(estimated_bytes)}"
    yield "Peak memory", both(lambda path: console.size(path.peak_memory_bytes), estimate)
    yield "To the first step", both(lambda path: console.duration(path.seconds_to_first_step))
    length = f"for {console.plural(found.run_steps, 'step')}, without evaluating and saving"
    yield "Expected length", both(lambda path: console.duration(path.expected_seconds), length)
    difference = ""
    if found.plain:
        difference = f"the losses differ by at most {_loss_difference(found):.2g} in any step"
        if has_dropout:
            difference += ", with dropout on"
    yield "Last loss", both(lambda path: f"{path.losses[-1]:.4f}", difference)
    yield "Parts that ran", ", ".join(found.tuned.parts_that_ran) or "none"
    if found.tuned.parts_that_did_not_run:
        yield "Did not run", ", ".join(found.tuned.parts_that_did_not_run)
