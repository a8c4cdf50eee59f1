"""`hf-clm status` and `hf-clm report` on a large study: their seconds, and the size of the page.

The runs are made up, with logs of the form and size that a mixture of two sources gives.
"""

import argparse
import json
import math
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from hf_clm.system.types import JsonObject

_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
_OPTIMIZERS = ("adamw_torch", "muon")
_SOURCES = {"code": -0.6, "prose": 0.6}  # how far each one's loss lies from the mean
_TOKENS_PER_STEP = 65_536
_EVALUATIONS = 50
_REPEATS = 3


def write_run(folder: Path, number: int, logs: int) -> None:
    settings = {
        "learning_rate": _RATES[number % len(_RATES)],
        "optim": _OPTIMIZERS[number // len(_RATES) % len(_OPTIMIZERS)],
        "weight_decay": 0.05 * (number // (len(_RATES) * len(_OPTIMIZERS))),
    }
    record = {"format_version": 1, "identity": {"steps": logs}, "status": "finished", "tracker_id": folder.name}
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "args.json").write_text(json.dumps({"_format_version": 1, **settings, "_defaults": {}}))

    noise = random.Random(number)
    floor = 2.8 + 0.1 * math.log10(settings["learning_rate"] / 1.5e-3) ** 2 + 0.08 * noise.random()
    with open(folder / "metrics.jsonl", "w") as file:
        for step in range(1, logs + 1):
            loss = floor + 8 / math.sqrt(1 + step / 10)
            rate = settings["learning_rate"] * min(1, 20 * step / logs, 5 * (1 - step / logs))
            print(json.dumps(_training_log(step, loss, rate, noise)), file=file)
            if step % max(1, logs // _EVALUATIONS) == 0:
                print(json.dumps(_evaluation_log(step, loss, noise)), file=file)


def _training_log(step: int, loss: float, rate: float, noise: random.Random) -> JsonObject:
    spike = 2.0 if noise.random() < 2e-5 else 0.0
    log = {
        "optimizer_step": step,
        "train/loss": noise.gauss(loss, 0.03) + spike,
        "train/grad_norm": noise.lognormvariate(-1, 0.1) + 10 * spike,
        "train/learning_rate": rate,
        "train/epoch": step / 7919,
        "train/tokens": step * _TOKENS_PER_STEP,
        "train/tokens_per_second": round(noise.gauss(400_000, 4000), 1),
        "train/mfu": noise.gauss(0.4, 0.004),
    }
    for name, offset in _SOURCES.items():
        log[f"train/{name}/loss"] = noise.gauss(loss + offset, 0.04) + spike
        log[f"train/{name}/tokens"] = step * _TOKENS_PER_STEP // len(_SOURCES)
    return log


def _evaluation_log(step: int, loss: float, noise: random.Random) -> JsonObject:
    log = {"optimizer_step": step, "eval/loss": loss, "eval/perplexity": math.exp(loss), "eval/tokens": 100_000}
    log |= {f"eval/{name}/loss": loss + offset for name, offset in _SOURCES.items()}
    return {**log, "eval/quiz/acc": noise.gauss(1.3 / loss, 0.004), "eval/runtime": 2.0}


def timed(*arguments: str) -> tuple[float, float]:
    """The least seconds on the clock, and of the CPU, from launch to exit."""
    times = []
    for _ in range(_REPEATS):
        started, cpu_before = time.perf_counter(), _cpu_seconds_of_children()
        subprocess.run([sys.executable, "-m", "hf_clm", *arguments], check=True, capture_output=True, cwd=harness.ROOT)
        times.append((time.perf_counter() - started, _cpu_seconds_of_children() - cpu_before))
    return min(clock for clock, _ in times), min(cpu for _, cpu in times)


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--logs", type=int, default=10_000, help="in each run")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for number in range(flags.runs):
            write_run(Path(folder, f"run-{number}"), number, flags.logs)
        rows = [[command, *timed(command, folder)] for command in ("status", "report")]
        log_bytes = sum(path.stat().st_size for path in Path(folder).glob("*/metrics.jsonl"))
        page_bytes = os.path.getsize(Path(folder, "report.html"))
    print(f"{harness.machine()}\n")
    print(
        f"{flags.runs} runs of {flags.logs:,} logs: {log_bytes / 1e6:.0f} MB, and a page of {page_bytes / 1e6:.2f} MB\n"
    )
    harness.print_table(["hf-clm", "Seconds", "CPU seconds"], [[name, f"{a:.2f}", f"{b:.2f}"] for name, a, b in rows])


if __name__ == "__main__":
    main()
