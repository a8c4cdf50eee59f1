"""The seconds that the checks and rehearsals add to a run's start, and the export's verification to its end."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness

_SMOL = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "train_file": "builtin:python-stdlib"}
_SHORT = {"block_size": 64, "per_device_train_batch_size": 1}
RUNS = {
    "quickstart": json.loads((harness.ROOT / "run_configs/quickstart.json").read_text()),
    "SmolLM2-135M": {**_SMOL, **_SHORT},
    "SmolLM2-135M, LoRA": {**_SMOL, **_SHORT, "lora_r": 8},
}
AT_THE_START = ("Optimizer", "Collisions", "Causality", "Export rehearsal")


def one_step(name: str) -> dict[str, float]:
    import hf_clm
    from hf_clm.checkpoints import exports
    from hf_clm.job import footprint, materials, starting
    from hf_clm.optim.rehearsal import Rehearsal
    from hf_clm.speed import tuning

    seconds: dict[str, float] = defaultdict(float)

    def timed(title: str, function: Callable) -> Callable:
        def call(*arguments: object, **keywords: object) -> object:
            started = time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                seconds[title] += time.perf_counter() - started

        return call

    for title, owner, function in (
        ("Optimizer", materials, "rehearse_optimizer"),
        ("Optimizer", Rehearsal, "check_schedule"),
        ("Collisions", footprint, "refuse_collisions"),
        ("Causality", tuning, "require_causal"),
        ("Export rehearsal", starting, "rehearse_export"),
        ("Verification", exports, "verify_export"),
    ):
        setattr(owner, function, timed(title, getattr(owner, function)))
    with tempfile.TemporaryDirectory() as folder:
        hf_clm.train(RUNS[name], max_steps=1, warmup_steps=0, output_dir=Path(folder), save_strategy="no")
    return seconds


def main() -> None:
    print(f"{harness.machine()}\n")
    rows = []
    for name in RUNS:
        found = harness.measure("checks", "one_step", name=name)
        if "error" in found:
            raise RuntimeError(f"{name}: {found['error']}")
        at_the_start = [found[title] for title in AT_THE_START]
        columns = [*at_the_start, sum(at_the_start), found["Verification"]]
        rows.append([name, *(f"{seconds:.2f}" for seconds in columns)])
    harness.print_table(["Seconds", *AT_THE_START, "Added to the start", "Verifying the export"], rows)


if __name__ == "__main__":
    main()
