"""A run in words: the plan before its first step, and the summary after its last."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerState

from .callbacks.eval_logging import number
from .checkpoints.state import evaluations, remembered
from .config.args_file import plain
from .console import count, duration, plural
from .data import ledger
from .job import Job
from .metrics import STEP, public_names
from .model.anatomy import parameter_count

Row = tuple[str, str]
_TRAINERS_DEFAULTS = {
    "lr_scheduler_type": "linear",
    "adam_beta2": 0.999,
    "weight_decay": 0.0,
    "dataloader_drop_last": False,
    "bf16": False,
}


def plan_rows(job: Job, model: Any, speed_ups: list[str], resumed_at: int = 0) -> Iterator[Row]:
    args, work = job.args, job.work
    total, trained = parameter_count(model), parameter_count(model, trainable=True)
    origin = (
        job.adapter or job.options.model_name_or_path or ("the given model" if job.objects.model else "from scratch")
    )
    yield (
        "Model",
        f"{job.config.model_type}, {origin}, {count(total)} parameters"
        + f", {count(trained)} trained" * (trained != total),
    )
    if args.do_train:
        yield "Data", ledger.describe(job.data.ledger["train"])
    yield "Evaluation", ledger.describe(job.data.ledger["eval"]) or "none"
    if args.do_train:
        tokens = args.global_batch * work.typical_length
        yield (
            "Global batch",
            (
                f"{plural(args.global_batch, 'sample')}, {count(tokens)} tokens: "
                f"{args.per_device_train_batch_size} per device × "
                f"{args.gradient_accumulation_steps} accumulated × {plural(args.processes, 'process')}"
            ),
        )
        epochs = (
            f" ({work.steps / work.order.steps_per_epoch:.3g} × the {work.order.steps_per_epoch:,} of an epoch)"
            if work.order
            else ""
        )
        yield (
            "Steps",
            f"{work.steps:,}{epochs}, {count(work.steps * tokens)} tokens in all"
            + f"; resuming after step {resumed_at:,}" * bool(resumed_at),
        )
        yield from _recipe(job)
    weights = str(next(model.parameters()).dtype).removeprefix("torch.")
    compute = str(args.compute_dtype or weights).removeprefix("torch.")
    backend = f", {args.backend}" if args.processes > 1 or args.backend != "DDP" else ""
    yield (
        "Precision",
        (compute if compute == weights else f"{compute} over {weights} weights") + f" on {args.hardware.kind}{backend}",
    )
    yield "Speed-ups", ", ".join(speed_ups) or "none"
    yield "Run folder", str(job.folder)


def _recipe(job: Job) -> Iterator[Row]:
    args, file = job.args, job.args.deepspeed or {}
    if "optimizer" in file:
        optimizer = f"{file['optimizer'].get('type')}, from the DeepSpeed file's optimizer block"
    else:
        beta1 = "0.95 → 0.85 → 0.95" if args.cycle_beta1 else args.adam_beta1
        scope = "every parameter" if args.weight_decay_scope == "all" else "matrices"
        optimizer = (
            f"{plain(args.optim)}, beta1 {beta1}, beta2 {args.adam_beta2}, decay {args.weight_decay:g} on {scope}"
        )
    yield "Optimizer", optimizer + (f", clipped at {args.max_grad_norm:g}" if args.max_grad_norm else ", not clipped")
    if "scheduler" in file:
        yield "Schedule", f"{file['scheduler'].get('type')}, from the DeepSpeed file's scheduler block"
    else:
        shape = args.lr_scheduler_kwargs or {}
        ours = args.lr_scheduler_type == "onecycle" and not args.warmup_given
        warmup = (
            max(1, round(shape.get("pct_start", 0.01) * job.work.steps))
            if ours
            else args.get_warmup_steps(job.work.steps)
        )
        yield "Schedule", f"{plain(args.lr_scheduler_type)}, up to {args.learning_rate:g} over {plural(warmup, 'step')}"
    differing = [
        f"{key} {str(plain(getattr(args, key))).lower()}"
        for key, stock in _TRAINERS_DEFAULTS.items()
        if key not in job.settings.given and getattr(args, key) != stock
    ]
    if differing:
        yield "Unlike Trainer", ", ".join(differing) + " (recipe: trainer restores its defaults)"


def disk_needs(job: Job, model: Any) -> dict[str, tuple[int, float]]:
    """For each kind of folder, how many there will be at most, and the bytes of one."""
    args, work = job.args, job.work
    size = next(model.parameters()).element_size()
    whole, trained = parameter_count(model) * size, parameter_count(model, trainable=True) * size
    exported = trained if job.options.lora_r else whole
    checkpoint = exported + (0 if args.save_only_model else trained * (2 if args.backend == "DDP" else 4))
    epochs = work.steps // work.order.steps_per_epoch if work.order else 0
    every = args.save_steps or 1
    every *= work.steps if every < 1 else 1
    asked = {"no": 0, "steps": -(-work.steps // max(1, int(every)))}.get(plain(args.save_strategy), epochs + 1)
    # One more is being written while those kept still stand.
    kept = min(asked, (args.save_total_limit or asked) + 1) + 3 * args.own_checkpoints
    return {
        "final model": (1, whole),
        "epoch export": (epochs * args.export_epochs, exported),
        "checkpoint": (kept, checkpoint),
    }


def summary_rows(state: TrainerState, folder: Path, seconds: float, passed_over: list[int]) -> Iterator[Row]:
    memory = remembered(state)
    losses = [public_names(entry, 0)["train/loss"] for entry in state.log_history if "loss" in entry]
    yield (
        "Trained",
        f"{plural(state.global_step, 'step')}, {count(memory.get('tokens', 0))} tokens; this start took "
        f"{duration(seconds)}",
    )
    if losses:
        yield "Training loss", " → ".join(map(number, dict.fromkeys([losses[0], losses[-1]])))
    if skipped := memory.get("skipped_steps"):
        yield "Skipped steps", f"{len(skipped):,}, the first being step {skipped[0]:,}"
    if passed_over:
        yield "Passed over", f"the data of {plural(len(passed_over), 'step')}, listed in ledger.json"
    scores = [public_names(entry, entry["step"]) for entry in evaluations(state)]
    for key in (key for key in (scores[-1] if scores else {}) if key.endswith("/loss")):
        ends = [scores[0], scores[-1]] if len(scores) > 1 and key in scores[0] else scores[-1:]
        text = " → ".join(number(s[key]) + (f" at step {s[STEP]:,}" if s[STEP] else " before") for s in ends)
        worse = len(ends) == 2 and None not in (ends[0][key], ends[1][key]) and ends[1][key] > ends[0][key]
        yield key, text + "  (worse)" * worse
    epochs = [
        s
        for s in scores
        if s.get("eval/loss") is not None and s.get("train/epoch") and float(s["train/epoch"]).is_integer()
    ]
    epochs = [s for s in epochs if (folder / f"epoch-{s['train/epoch']:.0f}").is_dir()]
    if epochs:
        best = min(epochs, key=lambda s: s["eval/loss"])
        yield "Best epoch", f"{folder}/epoch-{best['train/epoch']:.0f}, with eval/loss {number(best['eval/loss'])}"
    yield "Model", str(folder)
    yield "Report", str(folder / "report.html")
