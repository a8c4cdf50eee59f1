"""How long a checkpoint of GPT-2 124M pauses training, and how long a resume takes early and late in a run."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness

_SECONDS_BETWEEN = 12  # stands in for the minutes of training between two checkpoints


def pause(ours: bool) -> dict[str, Any]:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    import hf_clm

    pauses: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            time.sleep(_SECONDS_BETWEEN)
            self.since = time.perf_counter()

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step < state.max_steps:
                pauses.append(time.perf_counter() - self.since)

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (64, 8))]
    kind, arguments = (hf_clm.ClmTrainer, hf_clm.ClmTrainingArguments) if ours else (Trainer, TrainingArguments)
    with tempfile.TemporaryDirectory() as folder:
        args = arguments(folder, max_steps=5, save_steps=1, save_total_limit=2, use_cpu=not torch.cuda.is_available())
        kind(GPT2LMHeadModel(GPT2Config()), args, train_dataset=rows, callbacks=[Clock()]).train()
    return {"pauses": pauses}


def resume(step: int) -> dict[str, float]:
    """The checkpoint is a real one of step 10, with its step and its log moved on to `step`."""
    import numpy as np
    from transformers import TrainerCallback

    import hf_clm
    from hf_clm.checkpoints import manifests
    from hf_clm.system.metric_names import public_names

    class Stop(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.at = time.perf_counter()
            control.should_training_stop |= state.global_step >= 10

    with tempfile.TemporaryDirectory() as folder:
        rows = np.random.RandomState(0).randint(100, size=(1_000_000, 4)).tolist()
        Path(folder, "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        settings = {"model_type": "gpt2", "config_overrides": "n_layer=2,n_embd=64,n_head=2", "max_steps": 120_000}
        settings |= {"train_file": f"{folder}/rows.jsonl", "output_dir": f"{folder}/out", "cache_dir": folder}
        hf_clm.train(settings, callbacks=[Stop()])
        run = Path(folder, "out")
        (run / "model.safetensors").unlink()
        checkpoint = (run / "checkpoint-10").rename(run / f"checkpoint-{step}")
        state = json.loads((checkpoint / "trainer_state.json").read_text())
        history = [{**state["log_history"][0], "step": at} for at in range(10, step + 1, 10)]
        (checkpoint / "trainer_state.json").write_text(
            json.dumps({**state, "global_step": step, "log_history": history})
        )
        (run / "metrics.jsonl").unlink()
        (run / "metrics.jsonl").write_text("".join(json.dumps(public_names(e, e["step"])) + "\n" for e in history))
        manifests.seal(checkpoint, {**(manifests.read_manifest(checkpoint) or {}), "step": step})
        started, stop = time.perf_counter(), Stop()
        assert hf_clm.train(settings, callbacks=[stop]).state.global_step == step + 1
    return {"seconds": stop.at - started}


def main() -> None:
    print(harness.machine(), flush=True)
    stock, ours = (harness.measure("checkpoints", "pause", ours=side)["pauses"] for side in (False, True))
    for name, pauses in (("stock Trainer", stock), ("hf-clm", ours)):
        print(f"pauses of {name}: {', '.join(f'{seconds:.2f}' for seconds in pauses)} s")
    print(
        f"hf-clm ÷ stock: {statistics.median(ours) / statistics.median(stock):.2f} by the median, "
        f"{ours[0] / stock[0]:.2f} for the first"
    )
    for step in (10, 100_000):
        print(
            f"from train() to the step after {step:,}: "
            f"{harness.measure('checkpoints', 'resume', step=step)['seconds']:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
