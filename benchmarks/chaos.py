"""Kill real runs with SIGKILL at seeded random moments, and check that each ends on the uninterrupted run's bits."""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil

SETUPS = {
    "one process": (0, {}),
    "two processes": (2, {}),
    "ZeRO-3": (2, {"deepspeed": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}}),
}
# What shows on disk while each phase is under way, and how long a kill may then wait, in seconds.
PHASES = {
    "preparing": ("cache/hf-clm/tokens-*/*/_*-*", 0.5),
    "training": ("out/checkpoint-*", 0.3),
    "saving": ("out/_partial-checkpoint-*", 0.03),
    "exporting": ("out/_partial-epoch-*", 0.01),
    "finishing": ("out/_partial-model", 0.02),
}
SETTINGS = {
    "model_type": "gpt2", "config_overrides": {"n_layer": 2, "n_embd": 64, "n_head": 2, "n_positions": 32},
    "train_file": "../corpus.jsonl", "tokenizer_name": "../tokenizer", "validation_split_percentage": 1,
    "max_train_samples": 48, "max_eval_samples": 8, "per_device_train_batch_size": 2, "global_batch_size": 8,
    "num_train_epochs": 5, "learning_rate": 1e-3, "save_steps": 4, "save_total_limit": 2, "logging_steps": 3,
    "output_dir": "out", "cache_dir": "cache", "use_cpu": True,
}  # fmt: skip


@dataclass
class Outcome:
    kills: list[str] = field(default_factory=list)
    runs: int = 0
    problems: list[str] = field(default_factory=list)


def run_setup(root: Path, setup: str, kills: int, seed: int) -> Outcome:
    draw, outcome = random.Random(f"{seed} {setup}"), Outcome()
    _write_inputs(root)
    whole = root / f"{setup}, whole"
    _start(whole, setup)
    while len(outcome.kills) < kills:
        outcome.runs += 1
        folder, left = root / f"{setup}, {outcome.runs}", min(6, kills - len(outcome.kills))
        middle = draw.choices(["training", "saving", "saving", "exporting"], k=left)
        plan = [
            "preparing" if draw.random() < 0.7 else middle[0],
            *middle[1:-1],
            draw.choice(["finishing", middle[-1]]),
        ]
        for phase in plan[-left:]:
            if not _start(folder, setup, phase, draw):
                break
            outcome.kills.append(phase)
            outcome.problems += _unloadable(folder / "out")
        _start(folder, setup)
        outcome.problems += [*_unloadable(folder / "out"), *_differences(folder / "out", whole / "out")]
    return outcome


def _write_inputs(root: Path) -> None:
    from hf_clm.model.tokenizer import from_bpe, train_bpe

    texts = [file.read_text("utf-8") for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    from_bpe(train_bpe(texts[:5], 512)).save_pretrained(root / "tokenizer")
    (root / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def _start(folder: Path, setup: str, phase: str | None = None, draw: random.Random | None = None) -> bool:
    """Run the command, to its end or to a moment of `phase`. Returns whether it was killed."""
    processes, extra = SETUPS[setup]
    folder.mkdir(exist_ok=True)
    (folder / "run.json").write_text(json.dumps({**SETTINGS, **extra}))
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local_addr",
        "127.0.0.1",
        "--nproc_per_node",
        str(processes),
    ]
    pattern, delay = PHASES.get(phase or "", ("nothing", 0))
    stale = set(folder.glob(pattern))
    with open(folder / "log.txt", "w") as log:
        process = subprocess.Popen(
            [sys.executable, *launcher * bool(processes), "-m", "hf_clm.run", "run.json"],
            cwd=folder,
            stdout=log,
            stderr=log,
        )
    while draw and process.poll() is None:
        present = set(folder.glob(pattern))
        fresh = {path for path in present - stale if not path.name.endswith(".partial")}
        if fresh and (phase in ("preparing", "finishing") or draw.random() < 0.6):  # not always the first occasion
            family = [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
            time.sleep(draw.uniform(0, delay))
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
            return True
        stale = (stale & present) | fresh
        time.sleep(0.002)
    if process.wait():
        raise RuntimeError(f"the run in {folder} failed:\n{(folder / 'log.txt').read_text()}")
    return False


def _unloadable(run: Path) -> list[str]:
    from transformers import AutoModelForCausalLM

    from hf_clm.checkpoints.atomic import damage

    problems = []
    for folder in [*run.glob("checkpoint-*"), *run.glob("epoch-*"), *[run] * (run / "config.json").exists()]:
        problem = (
            damage(folder) or AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]
        )
        problems += [f"{folder}: {problem}"] * bool(problem)
    return problems


def _differences(run: Path, whole: Path) -> list[str]:
    def metrics(folder: Path) -> list[dict]:
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [
            {key: value for key, value in line.items() if not key.endswith(("second", "runtime"))} for line in lines
        ]

    models = [
        file.relative_to(whole)
        for pattern in ("model.safetensors", "epoch-*/model.safetensors")
        for file in whole.glob(pattern)
    ]
    problems = [f"{run / name} differs" for name in models if (run / name).read_bytes() != (whole / name).read_bytes()]
    return problems + [f"{run}: the metrics differ"] * (metrics(run) != metrics(whole))


def main() -> int:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    own, failed = parser.parse_args(), False
    transformers.logging.disable_progress_bar()
    for number, setup in enumerate(SETUPS):
        with tempfile.TemporaryDirectory() as root:
            outcome = run_setup(Path(root), setup, len(range(number, own.kills, len(SETUPS))), own.seed)
        phases = ", ".join(f"{count} {phase}" for phase, count in Counter(outcome.kills).items())
        verdict = (
            "\n  ".join(["FAILED", *outcome.problems])
            if outcome.problems
            else "all bit-identical, and every folder loads"
        )
        print(f"{setup}: {len(outcome.kills)} kills in {outcome.runs} runs ({phases}): {verdict}", flush=True)
        failed |= bool(outcome.problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
