"""What logging the loss by source costs: python -m benchmarks.sources [--key value ...]

One run trains a small Llama on two sources, and has the loss by source off in every other interval between two logs,
so that a machine whose speed drifts slows both alike. The flags are those of `hf-clm train`.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback

import hf_clm
from benchmarks import harness
from hf_clm.system.types import Json, JsonObject

VOCABULARY = 8192
_INTERVALS_TO_WARM_UP = 4


class _Alternating(hf_clm.ClmTrainer):
    def __init__(self, *arguments: Json, **options: Json) -> None:
        super().__init__(*arguments, **options)
        self.switch = _Switch(self)
        self.add_callback(self.switch)


class _Switch(TrainerCallback):
    def __init__(self, trainer: hf_clm.ClmTrainer) -> None:
        self.step_loss = trainer.step_loss
        self.clock = time.process_time if trainer.recipe.device.is_cpu else time.perf_counter
        self.times_of_logs: list[float] = []  # A log has waited for the device.
        self.other = None

    def on_log(self, *arguments: Json, **options: Json) -> None:
        if "loss" in options["logs"]:
            self.times_of_logs.append(self.clock())
            self.step_loss.by_source, self.other = self.other, self.step_loss.by_source  # type: ignore[assignment]


def _settings(folder: Path, flags: list[str]) -> JsonObject:
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=2
    )
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    sources = []
    for weight, name in enumerate(("a", "b"), start=1):
        rows = np.random.RandomState(weight).randint(VOCABULARY, size=(1000, 1024)).tolist()
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        sources.append({"path": str(folder / f"{name}.jsonl"), "name": name, "weight": weight})
    settings = {
        "model_name_or_path": str(folder / "model"),
        "train_file": sources,
        "output_dir": str(folder / "run"),
        "cache_dir": str(folder / "cache"),
        "block_size": 256,
        "per_device_train_batch_size": 8,
        "max_steps": 640,
        "logging_steps": 10,
        "save_strategy": "no",
        "export_epochs": False,
        "disable_tqdm": True,
    }
    given = {key.removeprefix("--"): _value(text) for key, text in zip(flags[::2], flags[1::2], strict=True)}
    return settings | given


def _value(text: str) -> Json:
    try:
        return json.loads(text)
    except ValueError:
        return text


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        trainer = hf_clm.train(_settings(Path(folder), sys.argv[1:]), trainer_class=_Alternating)
    assert isinstance(trainer, _Alternating)
    times = trainer.switch.times_of_logs[_INTERVALS_TO_WARM_UP:]
    per_step = [(end - start) / trainer.args.logging_steps for start, end in itertools.pairwise(times)]
    without, with_it = per_step[0::2], per_step[1::2]
    costs = [on / off - 1 for off, on in zip(without, with_it, strict=False)]
    lower, middle, upper = statistics.quantiles(costs)
    print(harness.machine())
    harness.print_table(
        ["A step without", "With loss by source", "Cost", "Its quartiles"],
        [
            [
                f"{1000 * statistics.median(without):.2f} ms",
                f"{1000 * statistics.median(with_it):.2f} ms",
                f"{middle:.2%}",
                f"{lower:.2%} to {upper:.2%}",
            ]
        ],
    )


if __name__ == "__main__":
    main()
