"""Training speed beside the legacy loop, a stock Trainer and, with --peers, tuned ones."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

from . import harness
from .workloads import WORKLOADS

OURS, STOCK = "hf-clm", "stock Trainer"
PEERS = {"Trainer, compiled": "torch", "Trainer, Liger": "liger_kernel", "TRL": "trl"}


def main() -> None:
    import torch

    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--peers", action="store_true", help="add the compiled Trainer, and Liger and TRL where installed"
    )
    parser.add_argument("--only", nargs="+", metavar="CONTENDER")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--planned_steps", type=int, help="the run's stated length; default: 20,000 on a GPU, else --steps"
    )
    parser.add_argument(
        "--shared", type=json.loads, default={}, metavar="JSON", help="settings for every Trainer, such as deepspeed"
    )
    parser.add_argument(
        "--ours", type=json.loads, default={}, metavar="JSON", help="settings for hf-clm alone, such as fp8"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    own = parser.parse_args()
    peers = [
        name
        for name, module in PEERS.items()
        if own.peers and importlib.util.find_spec(module) and (gpu or "Liger" not in name)
    ]
    planned = own.planned_steps or (20_000 if gpu else own.steps)
    print(f"{harness.machine()}; {own.steps} steps\n")
    results = {}
    for name in own.workloads or (["gpt2", "gpt2-no-dropout", "gptj", "llama1b"] if gpu else ["cpu-small"]):
        settings = {"name": name, "steps": own.steps, "planned_steps": planned, "shared": own.shared, "ours": own.ours}
        contenders = own.only or ["legacy loop", STOCK, *peers, OURS]
        results[name] = {who: harness.measure("contenders", "run", contender=who, **settings) for who in contenders}
        _report(name, results[name])
    if own.chart:
        _draw(results, own.chart)


def _report(name: str, results: dict[str, dict[str, Any]]) -> None:
    ran = {who: result for who, result in results.items() if "error" not in result}
    rows = [
        [
            who,
            f"{r['tokens_per_second']:,.0f}",
            f"{r['peak_bytes'] / 2**30:.2f}",
            f"{r['first_step']:.1f}",
            f"{r['launch_to_exit']:.1f}",
        ]
        for who, r in ran.items()
    ]
    harness.print_table([f"`{name}`", "Tokens/s", "Peak GiB", "First step done, s", "Launch to exit, s"], rows)
    for who, result in results.items():
        if who not in ran:
            print(f"{who} failed: {result['error']}")
        elif who != OURS and OURS in ran:
            speed, memory = (ran[OURS][key] / result[key] for key in ("tokens_per_second", "peak_bytes"))
            print(f"hf-clm ÷ {who}: {speed:.2f} × the speed, {memory:.2f} × the memory")
    print(flush=True)


def _draw(results: dict[str, dict[str, dict[str, Any]]], file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hf-clm"})
    figure = Figure((8, 2.3 * len(results)), layout="constrained")
    for (name, runs), pair in zip(
        results.items(), figure.subplots(len(results), 2, squeeze=False, sharey="row"), strict=True
    ):
        ran = {who: result for who, result in runs.items() if "error" not in result}
        colours = ["#0072b2" if who == OURS else "#b0b8c1" for who in ran]
        for axes, (key, unit, title, form) in zip(
            pair,
            (
                ("tokens_per_second", 1, "tokens per second", "{:,.0f}"),
                ("peak_bytes", 2**30, "peak memory, GiB", "{:.2f}"),
            ),
            strict=True,
        ):
            axes.bar_label(
                axes.barh(list(ran), [result[key] / unit for result in ran.values()], color=colours),
                fmt=form,
                padding=3,
            )
            axes.set(title=f"{name}: {title}", xticks=[], xmargin=0.18)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


if __name__ == "__main__":
    main()
