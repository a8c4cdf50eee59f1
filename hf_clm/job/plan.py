"""A run in words, before its first step."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints.optimizer_record import announce_jump
from hf_clm.config import deepspeed_file
from hf_clm.config.args_file import to_json_value
from hf_clm.data import ledger
from hf_clm.job.job import Job
from hf_clm.model.adapter_facts import adapter_methods, base_parameter_count, describe_adapters
from hf_clm.model.anatomy import parameter_count
from hf_clm.optim import description
from hf_clm.optim.description import Forecast
from hf_clm.optim.rehearsal import Rehearsal
from hf_clm.optim.wrappers import inner_optimizer, inner_scheduler
from hf_clm.system import console
from hf_clm.system.console import count, plural
from hf_clm.trainer import ClmTrainer

Row = tuple[str, str]


def plan_rows(job: Job, model: nn.Module, speed_ups: list[str], resumed_at: int = 0) -> Iterator[Row]:
    """Without a trainer, the optimizer and the scheduler are built over a few stand-in parameters."""
    recipe = _rehearsed_recipe(job, resumed_at) if job.args.do_train else []
    return _rows(job, model, next(model.parameters()).dtype, speed_ups, resumed_at, recipe)


def show_when_training_begins(job: Job, trainer: ClmTrainer, resumed_at: int) -> None:
    """Only then does the trainer have its optimizer and its scheduler, with any state from a checkpoint."""
    weights = next(trainer.model.parameters()).dtype  # before DeepSpeed casts them

    def show() -> None:
        optimizer, scheduler = inner_optimizer(trainer.optimizer), inner_scheduler(trainer.lr_scheduler)
        forecast = Forecast(optimizer, scheduler, trainer.state.global_step)
        decayed = description.decayed_parameters(optimizer, if_not_all="matrices")
        recipe = _recipe(job, forecast, type(optimizer).__name__, decayed)
        console.table("Plan", _rows(job, trainer.model, weights, trainer.tuning.labels, resumed_at, recipe))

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
    if state.global_step < job.workload.steps:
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
    compute = (job.recipe.compute_dtype if args.do_train else job.recipe.eval_dtype) or weights
    precision = f"{compute}" if compute == weights else f"{compute} over {weights} weights"
    backend = f", {job.backend.name}" if job.recipe.processes > 1 or not job.backend.keeps_plain_state else ""
    yield "Precision", f"{precision.replace('torch.', '')} on {job.recipe.device.kind}{backend}"
    yield "Speed-ups", ", ".join(speed_ups) or "none"
    yield "Run folder", str(job.folder)


def _model(job: Job, model: nn.Module) -> Iterator[Row]:
    origin = job.model.adapter or job.model.options.model_name_or_path
    if not origin:
        origin = "from scratch" if job.objects.model is None else "the given model"
    size, trained = base_parameter_count(model), parameter_count(model, trainable=True)
    text = f"{job.model.config.model_type}, {origin}, {count(size)} parameters"
    if adapter_methods(model):
        yield "Model", text
        yield "Adapters", f"{describe_adapters(model)}; {count(trained)} trained parameters"
    elif trained != size and job.args.do_train:
        yield "Model", f"{text}, {count(trained)} trained"
    else:
        yield "Model", text


def _length(job: Job, resumed_at: int) -> Iterator[Row]:
    args, work, order = job.args, job.workload, job.workload.order
    samples, length, about, epochs = work.steps * job.recipe.global_batch, work.typical_length, "about ", ""
    if order:
        whole, rest = divmod(work.steps, order.steps_per_epoch)
        samples = whole * order.samples + rest * job.recipe.global_batch  # an epoch's last batch may be short
        length = order.dataset.tokens / len(order.dataset)
        about = "" if length == work.length else "about "
        epochs = f" ({work.steps / order.steps_per_epoch:.3g} × the {order.steps_per_epoch:,} of an epoch)"
    yield (
        "Global batch",
        f"{plural(job.recipe.global_batch, 'sample')}, {about}{count(job.recipe.global_batch * length)} tokens: "
        f"{args.per_device_train_batch_size} per device × "
        f"{args.gradient_accumulation_steps} accumulated × {plural(job.recipe.processes, 'process')}",
    )
    resuming = f"; resuming after step {resumed_at:,}" if resumed_at else ""
    yield "Steps", f"{work.steps:,}{epochs}, {about}{count(samples * length)} tokens in all{resuming}"


def _rehearsed_forecast(job: Job, done: int) -> Forecast:
    layers = job.model.skeleton if job.args.optim_target_modules else None
    optimizer, scheduler = Rehearsal(
        job.args, job.recipe, given=job.settings.given, config=job.model.config, model=layers
    ).built(job.workload.steps)
    forecast = Forecast(optimizer, scheduler, 0)
    forecast.skip_to(done)
    return forecast


def _rehearsed_recipe(job: Job, done: int) -> list[Row]:
    """The stand-in has one group of parameters, and is of torch's class where the real one is ours or DeepSpeed's."""
    args, forecast = job.args, _rehearsed_forecast(job, done)
    if block := deepspeed_file.config_of(args).get("optimizer"):
        return _recipe(job, forecast, block["type"], "every parameter")
    name = "MuonWithAdamW" if args.optim == "muon" else type(forecast.optimizer).__name__
    return _recipe(job, forecast, name, "every parameter" if args.weight_decay_scope == "all" else "matrices")


def _recipe(job: Job, forecast: Forecast, optimizer_name: str, decayed: str) -> list[Row]:
    args, file = job.args, deepspeed_file.config_of(job.args)
    if forecast.next.step > job.workload.steps:  # only the ending is left to do
        return []
    course = forecast.until(job.workload.steps)
    optimizer = description.describe_optimizer(optimizer_name, forecast.optimizer, course, decayed)
    optimizer += f", clipped at {args.max_grad_norm:g}" if args.max_grad_norm else ", not clipped"
    schedule = description.schedule_name(forecast.scheduler, to_json_value(args.lr_scheduler_type))
    schedule += f", {description.describe_rates(course)}"
    if forecast.follows_scores:
        schedule += ", then as the evaluations decide"
    rows = {"Optimizer": optimizer, "Schedule": schedule}
    for label, block in (("Optimizer", "optimizer"), ("Schedule", "scheduler")):
        if block in file:
            rows[label] += f" (the DeepSpeed file's {block} block)"
    return list(rows.items())


def _unlike_trainer(job: Job) -> Iterator[Row]:
    if job.recipe.unlike_trainer:
        yield "Unlike Trainer", ", ".join(job.recipe.unlike_trainer) + " (recipe: trainer restores its defaults)"
    if extensions := job.objects.extension_names():
        yield "Your code", ", ".join(f"{key} {name}" for key, name in extensions.items())
