"""Kill real runs with SIGKILL at seeded random moments, and check that each ends on the uninterrupted run's bits."""

import argparse
import json
import random
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.forked import Ranks
from hf_clm.checkpoints.manifests import damage

_FROM_BASE = {"model_name_or_path": "../base", "model_type": None, "config_overrides": None}
_BEST = {"load_best_model_at_end": True, "eval_steps": 2, "eval_strategy": "steps", "learning_rate": 0.1}
_ROLLBACK = {"spike_guard": "rollback", "spike_factor": 1.1, "max_rollbacks": 30, "learning_rate": 0.01}
_EARLY_BEST = {"greater_is_better": True}  # the highest loss
SETUPS = {
    "one process": (0, {}),
    "two processes": (2, {}),
    "ZeRO-3": (2, {"deepspeed": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}}),
    "LoRA": (0, {**_FROM_BASE, "lora_r": 2, "lora_dropout": 0.1}),
    "pruning": (0, {"save_steps": 1, "save_total_limit": 1}),
    "best model": (0, {**_BEST, "save_total_limit": 1}),
    "rollback": (0, {**_ROLLBACK, "save_total_limit": 1}),
    "all together": (2, {**_FROM_BASE, **_BEST, **_ROLLBACK, "lora_r": 2, "save_total_limit": 3, **_EARLY_BEST}),
}
# What shows on disk while each phase is under way, and how long a kill may then wait, in seconds.
PHASES = {
    "preparing": ("cache/hf-clm/tokens-*/*/_*-*", 0.5),
    "training": ("out/checkpoint-*", 0.3),
    "saving": ("out/_partial-checkpoint-*", 0.03),
    "pruning": ("out/checkpoint-*", 0.005),  # which follows a new checkpoint at once
    "rolling back": (None, 0.05),  # shown by the count in run.json
    "exporting": ("out/_partial-epoch-*", 0.01),
    "finishing": ("out/_partial-model", 0.05),
}
USERS_FILES = ("notes.txt", "model.safetensors.bak", "profile/mine.txt", "checkpoint-900/mine.txt", "_partial-mine/a")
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
    outcome.problems += _not_exercised(whole / "out", SETUPS[setup][1])
    phases = ["training", "saving", "saving", "pruning", "exporting"]
    if "spike_guard" in SETUPS[setup][1]:
        phases += ["rolling back", "rolling back"]
    while len(outcome.kills) < kills:
        outcome.runs += 1
        folder, left = root / f"{setup}, {outcome.runs}", min(6, kills - len(outcome.kills))
        _write_users_files(folder / "out")
        middle = draw.choices(phases, k=left)
        plan = [
            "preparing" if draw.random() < 0.7 else middle[0],
            *middle[1:-1],
            draw.choice(["finishing", middle[-1]]),
        ]
        had_a_checkpoint = False
        for phase in plan[-left:]:
            if not _start(folder, setup, phase, draw):
                break
            outcome.kills.append(phase)
            outcome.problems += _unloadable(folder / "out")
            has_a_checkpoint = _has_a_checkpoint(folder / "out")
            if had_a_checkpoint and not has_a_checkpoint:
                outcome.problems.append(f"{folder}: no checkpoint is left after a kill while {phase}")
            had_a_checkpoint = has_a_checkpoint
        _start(folder, setup)
        outcome.problems += [*_unloadable(folder / "out"), *_differences(folder / "out", whole / "out")]
        outcome.problems += _harmed(folder / "out")
    return outcome


def _not_exercised(run: Path, settings: dict) -> list[str]:
    """A setup proves nothing unless its run really rolls back, or ends on an earlier model."""
    problems, state = [], json.loads((run / "trainer_state.json").read_text())
    if "spike_guard" in settings and not _rollbacks(run):
        problems.append(f"{run} never rolled back")
    if "load_best_model_at_end" in settings and state["best_global_step"] == state["global_step"]:
        problems.append(f"{run}: the best model is the last")
    return problems


def _rollbacks(run: Path) -> int:
    record = run / "run.json"
    return json.loads(record.read_text()).get("rollbacks", 0) if record.exists() else 0


def _has_a_checkpoint(run: Path) -> bool:
    """One that was moved aside for its successor counts, since the next start moves it back."""
    return any(damage(path) is None for path in (*run.glob("checkpoint-*"), *run.glob("_replaced-checkpoint-*")))


def _write_users_files(run: Path) -> None:
    for name in USERS_FILES:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(name)


def _harmed(run: Path) -> list[str]:
    harmed = [name for name in USERS_FILES if not (run / name).exists() or (run / name).read_text() != name]
    return [f"{run / name} was the user's, and has been changed" for name in harmed]


def _write_inputs(root: Path) -> None:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    from hf_clm.model.tokenizer import from_bpe, train_bpe

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=512, bos_token_id=0, eos_token_id=0, **SETTINGS["config_overrides"])
    GPT2LMHeadModel(config).save_pretrained(root / "base")
    texts = [file.read_text("utf-8") for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    from_bpe(train_bpe(texts[:5], 512)).save_pretrained(root / "tokenizer")
    (root / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def _start(folder: Path, setup: str, phase: str | None = None, draw: random.Random | None = None) -> bool:
    """Run the command, to its end or to a moment of `phase`. Returns whether it was killed."""
    processes, extra = SETUPS[setup]
    folder.mkdir(exist_ok=True)
    (folder / "run.json").write_text(json.dumps({**SETTINGS, **extra}))
    stale = _signs(folder, phase)
    ranks = Ranks(["-m", "hf_clm.run", "run.json"], folder, folder / "log.txt", processes)
    while phase and draw and ranks.poll() is None:
        present = _signs(folder, phase)
        fresh = present - stale
        if fresh and (phase in ("preparing", "finishing") or draw.random() < 0.6):  # not always the first occasion
            time.sleep(draw.uniform(0, PHASES[phase][1]))
            if ranks.poll() is None:
                ranks.kill()
                return True
        stale = present
        time.sleep(0.002)
    if ranks.wait():
        raise RuntimeError(f"the run in {folder} failed:\n{(folder / 'log.txt').read_text()}")
    return False


def _signs(folder: Path, phase: str | None) -> set[str]:
    """A new one shows that the phase has begun."""
    if phase is None:
        return set()
    pattern = PHASES[phase][0]
    if pattern is None:
        return {str(_rollbacks(folder / "out"))}
    return {str(path) for path in folder.glob(pattern) if not path.name.endswith(".partial")}


def _unloadable(run: Path) -> list[str]:
    from transformers import AutoModelForCausalLM

    folders = [path for path in (*run.glob("checkpoint-*"), *run.glob("epoch-*")) if path.name != "checkpoint-900"]
    if (run / "config.json").exists():
        folders.append(run)
    problems = []
    for folder in folders:
        problem = damage(folder)
        if problem is None and (folder / "config.json").exists():
            problem = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]
        if problem:
            problems.append(f"{folder}: {problem}")
    return problems


def _differences(run: Path, whole: Path) -> list[str]:
    def metrics(folder: Path) -> list[dict]:
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [
            {key: value for key, value in line.items() if not key.endswith(("second", "runtime"))} for line in lines
        ]

    models = [
        file.relative_to(whole)
        for pattern in ("model.safetensors", "adapter/*.safetensors", "epoch-*/*.safetensors")
        for file in whole.glob(pattern)
    ]
    problems = [f"{run / name} differs" for name in models if (run / name).read_bytes() != (whole / name).read_bytes()]
    return problems + [f"{run}: the metrics differ"] * (metrics(run) != metrics(whole))


def main() -> int:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="in all, shared among the setups")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--seed", type=int, default=0)
    own, failed = parser.parse_args(), False
    transformers.logging.disable_progress_bar()
    for number, setup in enumerate(own.setups):
        with tempfile.TemporaryDirectory() as root:
            outcome = run_setup(Path(root), setup, len(range(number, own.kills, len(own.setups))), own.seed)
        phases = ", ".join(f"{count} {phase}" for phase, count in Counter(outcome.kills).items())
        verdict = (
            "\n  ".join(["FAILED", *outcome.problems])
            if outcome.problems
            else "all bit-identical, with a whole checkpoint throughout and the user's files unchanged"
        )
        print(f"{setup}: {len(outcome.kills)} kills in {outcome.runs} runs ({phases}): {verdict}", flush=True)
        failed |= bool(outcome.problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
