"""A run in words, before its first step."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.recipe import announce_jump, unwrapped
from hf_clm.config.args_file import plain
from hf_clm.data import ledger
from hf_clm.job.job import Job
from hf_clm.model.adapter_facts import adapter_methods, base_parameter_count, describe_adapters
from hf_clm.model.anatomy import parameter_count
from hf_clm.optim import description
from hf_clm.optim.description import Forecast
from hf_clm.optim.rehearsal import Rehearsal
from hf_clm.system import console
from hf_clm.system.console import count, plural
from hf_clm.trainer import ClmTrainer

Row = tuple[str, str]
_TRAINERS_DEFAULTS = {
    "lr_scheduler_type": "linear",
    "adam_beta2": 0.999,
    "weight_decay": 0.0,
    "dataloader_drop_last": False,
    "bf16": False,
}


def plan_rows(job: Job, model: nn.Module, speed_ups: list[str], resumed_at: int = 0) -> Iterator[Row]:
    """Without a trainer, the optimizer and the scheduler are built over a few stand-in parameters."""
    recipe = _rehearsed_recipe(job, resumed_at) if job.args.do_train else []
    return _rows(job, model, next(model.parameters()).dtype, speed_ups, resumed_at, recipe)


def show_when_training_begins(job: Job, trainer: ClmTrainer, resumed_at: int) -> None:
    """Only then does the trainer have its optimizer and its scheduler, with any state from a checkpoint."""
    weights = next(trainer.model.parameters()).dtype  # before DeepSpeed casts them

    def show() -> None:
        optimizer, scheduler = unwrapped(trainer.optimizer, trainer.lr_scheduler)
        forecast = Forecast(optimizer, scheduler, trainer.state.global_step)
        decayed = description.decayed_parameters(optimizer, if_not_all="matrices")
        recipe = _recipe(job, forecast, type(optimizer).__name__, decayed)
        console.table("Plan", _rows(job, trainer.model, weights, trainer.tuning.parts, resumed_at, recipe))

    trainer.callback_handler.callbacks.insert(0, _AtTrainBegin(show))


class _AtTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.pending = [action]

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self.pending:
            self.pending.pop()()


def announce_expected_jump(job: Job, checkpoint: Path) -> None:
    """The note that a run would give on resuming from `checkpoint`, if its rate changes."""
    state = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
    if state.global_step < job.work.steps:
        announce_jump(_rehearsed_forecast(job, state.global_step), state)


def _rows(
    job: Job, model: nn.Module, weights: torch.dtype, speed_ups: list[str], resumed_at: int, recipe: Sequence[Row]
) -> Iterator[Row]:
    args = job.args
    yield from _model(job, model)
    if args.do_train:
        yield "Data", ledger.describe(job.data.ledger["train"])
    yield "Evaluation", ledger.describe(job.data.ledger["eval"]) or "none"
    if args.do_train:
        yield from _length(job, resumed_at)
        yield from recipe
        yield from _unlike_trainer(job)
    compute = (args.compute_dtype if args.do_train else args.eval_dtype) or weights
    precision = f"{compute}" if compute == weights else f"{compute} over {weights} weights"
    backend = f", {args.backend}" if args.processes > 1 or args.backend != "DDP" else ""
    yield "Precision", f"{precision.replace('torch.', '')} on {args.hardware.kind}{backend}"
    yield "Speed-ups", ", ".join(speed_ups) or "none"
    yield "Run folder", str(job.folder)


def _model(job: Job, model: nn.Module) -> Iterator[Row]:
    origin = job.adapter or job.options.model_name_or_path
    if not origin:
        origin = "from scratch" if job.objects.model is None else "the given model"
    size, trained = base_parameter_count(model), parameter_count(model, trainable=True)
    text = f"{job.config.model_type}, {origin}, {count(size)} parameters"
    if adapter_methods(model):
        yield "Model", text
        yield "Adapters", f"{describe_adapters(model)}; {count(trained)} trained parameters"
    elif trained != size and job.args.do_train:
        yield "Model", f"{text}, {count(trained)} trained"
    else:
        yield "Model", text


def _length(job: Job, resumed_at: int) -> Iterator[Row]:
    args, work, order = job.args, job.work, job.work.order
    samples, length, about, epochs = work.steps * args.global_batch, work.typical_length, "about ", ""
    if order:
        whole, rest = divmod(work.steps, order.steps_per_epoch)
        samples = whole * order.samples + rest * args.global_batch  # an epoch's last batch may be short
        length = order.dataset.tokens / len(order.dataset)
        about = "" if length == work.length else "about "
        epochs = f" ({work.steps / order.steps_per_epoch:.3g} × the {order.steps_per_epoch:,} of an epoch)"
    yield (
        "Global batch",
        f"{plural(args.global_batch, 'sample')}, {about}{count(args.global_batch * length)} tokens: "
        f"{args.per_device_train_batch_size} per device × "
        f"{args.gradient_accumulation_steps} accumulated × {plural(args.processes, 'process')}",
    )
    resuming = f"; resuming after step {resumed_at:,}" if resumed_at else ""
    yield "Steps", f"{work.steps:,}{epochs}, {about}{count(samples * length)} tokens in all{resuming}"


def _rehearsed_forecast(job: Job, done: int) -> Forecast:
    layers = job.skeleton if job.args.optim_target_modules else None
    optimizer, scheduler = Rehearsal(job.args, job.settings.given, job.config, layers).built(job.work.steps)
    forecast = Forecast(optimizer, scheduler, 0)
    forecast.skip_to(done)
    return forecast


def _rehearsed_recipe(job: Job, done: int) -> list[Row]:
    """The stand-in has one group of parameters, and is of torch's class where the real one is ours or DeepSpeed's."""
    args, forecast = job.args, _rehearsed_forecast(job, done)
    if block := (args.deepspeed or {}).get("optimizer"):
        return _recipe(job, forecast, block["type"], "every parameter")
    name = "MuonWithAdamW" if args.optim == "muon" else type(forecast.optimizer).__name__
    return _recipe(job, forecast, name, "every parameter" if args.weight_decay_scope == "all" else "matrices")


def _recipe(job: Job, forecast: Forecast, optimizer_name: str, decayed: str) -> list[Row]:
    args, file = job.args, job.args.deepspeed or {}
    if forecast.next.step > job.work.steps:  # only the ending is left to do
        return []
    course = forecast.until(job.work.steps)
    optimizer = description.describe_optimizer(optimizer_name, forecast.optimizer, course, decayed)
    optimizer += f", clipped at {args.max_grad_norm:g}" if args.max_grad_norm else ", not clipped"
    schedule = description.schedule_name(forecast.scheduler, plain(args.lr_scheduler_type))
    schedule += f", {description.describe_rates(course)}"
    if forecast.follows_scores:
        schedule += ", then as the evaluations decide"
    rows = {"Optimizer": optimizer, "Schedule": schedule}
    for label, block in (("Optimizer", "optimizer"), ("Schedule", "scheduler")):
        if block in file:
            rows[label] += f" (the DeepSpeed file's {block} block)"
    return list(rows.items())


def _unlike_trainer(job: Job) -> Iterator[Row]:
    args = job.args
    replaced = ["lr_scheduler_type"] if "scheduler" in (args.deepspeed or {}) else []
    differing = [
        f"{key} {str(plain(getattr(args, key))).lower()}"
        for key, stock in _TRAINERS_DEFAULTS.items()
        if key not in (*job.settings.given, *replaced) and getattr(args, key) != stock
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
