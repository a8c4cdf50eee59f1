"""Training speed beside the legacy loop, a stock Trainer and, with --peers, tuned ones."""

import argparse
import importlib.util
import json
from pathlib import Path

from benchmarks import harness
from benchmarks.workloads import WITH_MICRO_BATCH, WORKLOADS
from hf_clm.system.types import JsonObject

OURS = "hf-clm"
STOCK = "stock Trainer"
LEGACY = "legacy loop"
# Each with the module that it needs.
PEERS = {"Trainer, compiled": "torch", "Trainer, Liger": "liger_kernel", "TRL": "trl", "TRL, padding_free": "trl"}
GPU_WORKLOADS = ["gpt2", "gpt2-no-dropout", "gptj", "llama1b", "smol-lora", "smol-qlora", "smol-full"]
# On a CPU, smaller micro-batches of chats have less padding and take less memory. TRL is fastest with one chat in each.
SMALL_MICRO_BATCHES = [f"TRL{WITH_MICRO_BATCH}1", f"{OURS}{WITH_MICRO_BATCH}2"]
GIB = 2**30
# For each contender, what `contenders.run` has measured, or an "error".
Results = dict[str, JsonObject]


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    add("--peers", action="store_true", help="add the compiled Trainer, and Liger and TRL where installed")
    add("--only", nargs="+", metavar="CONTENDER", help=f"a name may end in '{WITH_MICRO_BATCH}N'")
    add("--steps", type=int, default=20)
    add("--planned_steps", type=int, help="the run's stated length; default: 20,000 on a GPU, else --steps")
    add("--shared", type=json.loads, default={}, metavar="JSON", help="settings for every Trainer, such as deepspeed")
    add("--ours", type=json.loads, default={}, metavar="JSON", help="settings for hf-clm alone, such as fp8")
    add("--chats", metavar="FILE.jsonl", help="rows of `messages` for LoRA's workloads, in place of ours")
    add("--rounds", type=int, default=1, help="run the contenders in turn so often; each one's best counts")
    add("--chart", type=Path, metavar="FILE.svg")
    return parser.parse_args()


def main() -> None:
    import torch

    options = _parse_options()
    has_gpu = torch.cuda.is_available()
    peers = _usable_peers(has_gpu=has_gpu) if options.peers else []
    default_workloads = GPU_WORKLOADS if has_gpu else ["cpu-small"]
    settings = {
        "steps": options.steps,
        "planned_steps": options.planned_steps or (20_000 if has_gpu else options.steps),
        "shared": options.shared,
        "ours": options.ours,
        "chats": options.chats,
    }
    print(f"{harness.machine()}; {options.steps} steps\n")
    by_workload = {}
    for name in options.workloads or default_workloads:
        contenders = [STOCK, *peers, OURS]
        if not WORKLOADS[name].pretrained:  # The script that hf-clm replaces only trains new models.
            contenders.insert(0, LEGACY)
        if WORKLOADS[name].lora_rank and "TRL" in peers and not has_gpu:
            contenders += SMALL_MICRO_BATCHES
        results, matmul_flops = _best_of(options.rounds, options.only or contenders, {"name": name, **settings})
        _report(name, results, matmul_flops)
        by_workload[name] = results
    if options.chart:
        _draw(by_workload, options.chart)


def _usable_peers(*, has_gpu: bool) -> list[str]:
    installed = [name for name, module in PEERS.items() if importlib.util.find_spec(module)]
    return [name for name in installed if has_gpu or "Liger" not in name]


def _best_of(rounds: int, contenders: list[str], settings: JsonObject) -> tuple[Results, float]:
    """Each contender's fastest run, and the best matmul. What else runs on a machine only ever slows them down."""
    runs: dict[str, list[JsonObject]] = {contender: [] for contender in contenders}
    matmul_flops = []
    for _ in range(rounds):
        for contender in contenders:
            runs[contender].append(harness.measure("contenders", "run", contender=contender, **settings))
        matmul_flops.append(harness.measure("contenders", "best_matmul")["flops"])
    fastest = {contender: max(runs[contender], key=lambda run: run.get("tokens_per_second", 0)) for contender in runs}
    return fastest, max(matmul_flops)


def _without_failures(results: Results) -> Results:
    return {contender: result for contender, result in results.items() if "error" not in result}


def _report(name: str, results: Results, matmul_flops: float) -> None:
    finished = _without_failures(results)
    header = [
        f"`{name}`",
        "Tokens/s",
        f"Of {matmul_flops / 1e9:,.0f} GFLOP/s",
        "Peak GiB",
        "Before saving",
        "First step done, s",
        "Launch to exit, s",
    ]
    rows = [
        [
            contender,
            f"{result['tokens_per_second']:,.0f}",
            f"{result['flops'] / matmul_flops:.0%}",
            f"{result['peak_bytes'] / GIB:.2f}",
            f"{result['peak_bytes_in_training'] / GIB:.2f}",
            f"{result['first_step']:.1f}",
            f"{result['launch_to_exit']:.1f}",
        ]
        for contender, result in finished.items()
    ]
    harness.print_table(header, rows)

    for contender, result in results.items():
        if contender not in finished:
            print(f"{contender} failed: {result['error']}")
    others = {contender: result for contender, result in finished.items() if not contender.startswith(OURS)}
    for our_name in [contender for contender in finished if contender not in others]:
        for contender, result in others.items():
            speed = finished[our_name]["tokens_per_second"] / result["tokens_per_second"]
            memory = finished[our_name]["peak_bytes"] / result["peak_bytes"]
            print(f"{our_name} ÷ {contender}: {speed:.2f} × the speed, {memory:.2f} × the memory")
    if ours := finished.get(OURS):
        added = ours["check"] / (ours["first_step"] - ours["check"])
        print(f"The start-up check took {ours['check']:.1f} s, which adds {added:.0%} to the first step")
    print(flush=True)


def _draw(by_workload: dict[str, Results], file: Path) -> None:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    def draw_bars(axes: Axes, title: str, values: dict[str, float], label_format: str) -> None:
        colours = ["#0072b2" if contender.startswith(OURS) else "#b0b8c1" for contender in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, fmt=label_format, padding=3)
        axes.set(title=title, xticks=[], xmargin=0.18)
        axes.spines[["top", "right", "bottom"]].set_visible(False)

    # With a fixed salt and no metadata, the same results give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hf-clm"})
    figure = Figure((8, 2.3 * len(by_workload)), layout="constrained")
    grid = figure.subplots(len(by_workload), 2, squeeze=False, sharey="row")
    for (name, results), (left, right) in zip(by_workload.items(), grid, strict=True):
        finished = _without_failures(results)
        speeds = {contender: result["tokens_per_second"] for contender, result in finished.items()}
        peaks = {contender: result["peak_bytes"] / GIB for contender, result in finished.items()}
        draw_bars(left, title=f"{name}: tokens per second", values=speeds, label_format="{:,.0f}")
        draw_bars(right, title=f"{name}: peak memory, GiB", values=peaks, label_format="{:.2f}")
    figure.savefig(file, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


if __name__ == "__main__":
    main()
