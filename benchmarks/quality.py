"""What Muon and fp8 do to the loss on real text: the quickstart's model and data, each run on a whole schedule."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness


def train(steps: int, settings: dict[str, Any]) -> dict[str, Any]:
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


def _run(steps: int, **settings: Any) -> float:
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


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["muon", "fp8"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rates", type=float, nargs="+", default=[1.5e-3, 3e-3, 6e-3])
    own = parser.parse_args()
    print(harness.machine(), flush=True)
    if own.part == "fp8":
        for fp8 in (False, torch.cuda.is_available() or "emulate"):
            _run(own.steps, fp8=fp8)
        return
    goal = min(_run(own.steps, learning_rate=rate) for rate in own.rates)
    half = own.steps // 2
    short, rate = min((_run(half, optim="muon", learning_rate=2 * rate), 2 * rate) for rate in own.rates)
    if short < goal:
        verdict = f"under {half} steps"
    elif (long := _run(own.steps, optim="muon", learning_rate=rate)) > goal:
        verdict = f"over {own.steps} steps"
    else:
        verdict = f"about {np.exp(np.interp(goal, [long, short], np.log([own.steps, half]))):.0f} steps"
    print(f"Muon reaches AdamW's {goal:.4f} of {own.steps} steps in {verdict}")


if __name__ == "__main__":
    main()
