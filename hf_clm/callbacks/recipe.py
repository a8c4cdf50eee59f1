"""A record of what the optimizer did, for the model card, and a note when a resume changes the rate."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints.state import remembered
from hf_clm.config.args_file import plain
from hf_clm.optim import description
from hf_clm.optim.description import Course, Forecast, Update
from hf_clm.speed.parts.clipping import innermost
from hf_clm.system import console


class RecipeCallback(TrainerCallback):
    """Reads the optimizer before each step. Checkpoints hold the record, so it covers all of a run's starts."""

    own_optimizer = own_scheduler = False  # the user passed the object, so the settings do not describe it

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.own_optimizer, self.own_scheduler = kwargs["optimizer"] is not None, kwargs["lr_scheduler"] is not None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if 0 < state.global_step < state.max_steps:
            optimizer, scheduler = unwrapped(kwargs["optimizer"], kwargs["lr_scheduler"])
            if jump := announce_jump(Forecast(optimizer, scheduler, state.global_step), state):
                remembered(state).setdefault("rate_jumps", []).append(jump)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        record_step(
            state,
            kwargs["optimizer"],
            kwargs["lr_scheduler"],
            schedule_setting=None if self.own_scheduler else plain(args.lr_scheduler_type),
            decayed="some parameters" if self.own_optimizer else "matrices",
        )


def unwrapped(optimizer: object, scheduler: object) -> tuple[Optimizer, LRScheduler]:
    """The two objects under accelerate's and DeepSpeed's wrappers."""
    return innermost(optimizer), getattr(scheduler, "scheduler", scheduler)  # type: ignore[arg-type]


def record_step(
    state: TrainerState,
    optimizer: object,
    scheduler: object,
    schedule_setting: str | None = None,
    decayed: str = "some parameters",
) -> None:
    """Add the step that is about to be taken, unless another callback has."""
    optimizer, scheduler = unwrapped(optimizer, scheduler)
    course = recorded_course(state)
    if (course and course.last.step > state.global_step) or optimizer.param_groups[0].get("lr") is None:
        return
    update = Update.of(optimizer, state.global_step + 1)
    course = course.followed_by(update) if course else Course(update, update, update)
    decayed = description.decayed_parameters(optimizer, if_not_all=decayed)
    remembered(state)["recipe"] = {
        "course": [list(update) for update in course],
        "optimizer": description.describe_optimizer(type(optimizer).__name__, optimizer, course, decayed),
        "schedule": description.schedule_name(scheduler, schedule_setting),
    }


def recorded_course(state: TrainerState) -> Course | None:
    record = remembered(state).get("recipe")
    return Course(*(Update(*update) for update in record["course"])) if record else None


def recorded_recipe(state: TrainerState) -> dict[str, str]:
    """In words. Empty before the first step."""
    course = recorded_course(state)
    if course is None:
        return {}
    record = remembered(state)["recipe"]
    schedule = f"{record['schedule']}, {description.describe_rates(course)}"
    for jump in remembered(state).get("rate_jumps", []):
        schedule += f"; changed on resuming, {jump}"
    return {"Optimizer": record["optimizer"], "Schedule": schedule}


def announce_jump(forecast: Forecast, state: TrainerState) -> str | None:
    """Returns the jump in words, if the schedule gives a past step another rate than the one that it was taken at."""
    before, after = _latest_update(state), forecast.next
    if before is None or forecast.follows_scores or _same_rate(forecast.scheduled(before.step), before):
        return None
    jump = f"from {before.rate:.4g} at step {before.step:,} to {after.rate:.4g} at step {after.step:,}"
    console.note(f"on the new schedule the learning rate jumps {jump}.")
    return jump


def _latest_update(state: TrainerState) -> Update | None:
    if course := recorded_course(state):
        return course.last
    # A stock Trainer's checkpoint, or one of an earlier release, has only its logs.
    logged = next((entry for entry in reversed(state.log_history) if "learning_rate" in entry), None)
    return Update(logged["step"], logged["learning_rate"], None) if logged else None


def _same_rate(one: Update, other: Update) -> bool:
    return f"{one.rate:.4g}" == f"{other.rate:.4g}"
