"""Training speed beside the legacy loop, a stock Trainer and, with --peers, tuned ones."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.workloads import WORKLOADS

OURS, STOCK = "hf-clm", "stock Trainer"
PEERS = {"Trainer, compiled": "torch", "Trainer, Liger": "liger_kernel", "TRL": "trl", "TRL, padding_free": "trl"}
GPU_WORKLOADS = ["gpt2", "gpt2-no-dropout", "gptj", "llama1b", "smol-lora", "smol-full"]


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
    parser.add_argument("--chats", metavar="FILE.jsonl", help="rows of `messages` for smol-lora, in place of ours")
    parser.add_argument(
        "--rounds", type=int, default=1, help="run the contenders in turn so often; each one's best counts"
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
    for name in own.workloads or (GPU_WORKLOADS if gpu else ["cpu-small"]):
        settings = {"name": name, "steps": own.steps, "planned_steps": planned, "shared": own.shared, "ours": own.ours}
        # The script that hf-clm replaces trains new models on whole blocks.
        legacy = [] if WORKLOADS[name].pretrained else ["legacy loop"]
        contenders = own.only or [*legacy, STOCK, *peers, OURS]
        results[name], matmul = _best_of(own.rounds, contenders, {**settings, "chats": own.chats})
        _report(name, results[name], matmul)
    if own.chart:
        _draw(results, own.chart)


def _best_of(rounds: int, contenders: list[str], settings: dict[str, Any]) -> tuple[dict[str, dict[str, Any]], float]:
    """Each contender's fastest run, and the best matmul. What else runs on a machine only ever slows them down."""
    runs: dict[str, list[dict[str, Any]]] = {who: [] for who in contenders}
    matmuls = []
    for _ in range(rounds):
        for who in contenders:
            runs[who].append(harness.measure("contenders", "run", contender=who, **settings))
        matmuls.append(harness.measure("contenders", "best_matmul")["flops"])
    best = {who: max(own, key=lambda run: run.get("tokens_per_second", 0)) for who, own in runs.items()}
    return best, max(matmuls)


def _report(name: str, results: dict[str, dict[str, Any]], matmul: float) -> None:
    ran = {who: result for who, result in results.items() if "error" not in result}
    rows = [
        [
            who,
            f"{r['tokens_per_second']:,.0f}",
            f"{r['flops'] / matmul:.0%}",
            f"{r['peak_bytes'] / 2**30:.2f}",
            f"{r['first_step']:.1f}",
            f"{r['launch_to_exit']:.1f}",
        ]
        for who, r in ran.items()
    ]
    harness.print_table(
        [
            f"`{name}`",
            "Tokens/s",
            f"Of {matmul / 1e9:,.0f} GFLOP/s",
            "Peak GiB",
            "First step done, s",
            "Launch to exit, s",
        ],
        rows,
    )
    for who, result in results.items():
        if who not in ran:
            print(f"{who} failed: {result['error']}")
        elif who != OURS and OURS in ran:
            speed, memory = (ran[OURS][key] / result[key] for key in ("tokens_per_second", "peak_bytes"))
            print(f"hf-clm ÷ {who}: {speed:.2f} × the speed, {memory:.2f} × the memory")
    if OURS in ran:
        check, first_step = ran[OURS]["check"], ran[OURS]["first_step"]
        print(f"The start-up check took {check:.1f} s, which adds {check / (first_step - check):.0%} to the first step")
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
