"""What Muon and fp8 do to the loss on real text: the quickstart's model and data, each run on a whole schedule."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import harness
from hf_clm.system.types import Json, JsonObject


def train(steps: int, settings: JsonObject) -> JsonObject:
    import hf_clm

    shared = {
        "max_steps": steps,
        "warmup_steps": 0.1,
        "logging_steps": 0.2,
        "eval_on_start": False,
        "sample_prompts": None,
    }
    with tempfile.TemporaryDirectory() as folder:
        hf_clm.train(harness.ROOT / "run_configs/quickstart.json", **shared, **settings, output_dir=folder)
        lines = [json.loads(line) for line in Path(folder, "quickstart/metrics.jsonl").read_text().splitlines()]
    return {"loss": lines[-1]["eval/loss"], "curve": [line["train/loss"] for line in lines if "train/loss" in line]}


def _final_loss(steps: int, **settings: Json) -> float:
    result = harness.measure("quality", "train", steps=steps, settings=settings)
    if "error" in result:
        raise RuntimeError(result["error"])
    curve = " ".join(f"{loss:.3f}" for loss in result["curve"])
    print(
        f"{settings}, {steps} steps: eval/loss {result['loss']:.4f}; train/loss {curve}; "
        f"{result['launch_to_exit']:.0f} s",
        flush=True,
    )
    return result["loss"]


def _compare_fp8(steps: int) -> None:
    import torch

    _final_loss(steps, fp8=False)
    _final_loss(steps, fp8=True if torch.cuda.is_available() else "emulate")


def _compare_muon(steps: int, rates: list[float]) -> None:
    """How many steps Muon needs for the best loss that AdamW reaches in `steps`. Muon gets twice the rates."""
    goal = min(_final_loss(steps, learning_rate=rate) for rate in rates)
    half = steps // 2
    loss_by_rate = {2 * rate: _final_loss(half, optim="muon", learning_rate=2 * rate) for rate in rates}
    best_rate = min(loss_by_rate, key=lambda rate: loss_by_rate[rate])
    short_loss = loss_by_rate[best_rate]
    if short_loss < goal:
        verdict = f"under {half} steps"
    else:
        long_loss = _final_loss(steps, optim="muon", learning_rate=best_rate)
        if long_loss > goal:
            verdict = f"over {steps} steps"
        else:  # This takes the loss to be linear in the logarithm of the steps.
            log_steps = np.interp(goal, [long_loss, short_loss], np.log([steps, half]))
            verdict = f"about {np.exp(log_steps):.0f} steps"
    print(f"Muon reaches AdamW's {goal:.4f} of {steps} steps in {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["muon", "fp8"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rates", type=float, nargs="+", default=[1.5e-3, 3e-3, 6e-3])
    options = parser.parse_args()
    print(harness.machine(), flush=True)
    if options.subject == "fp8":
        _compare_fp8(options.steps)
    else:
        _compare_muon(options.steps, options.rates)


if __name__ == "__main__":
    main()
