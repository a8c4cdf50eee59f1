"""A record of what the optimizer did. Checkpoints hold it, so it covers all of a run's starts."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerState

from hf_clm.checkpoints.state import run_state
from hf_clm.optim import description
from hf_clm.optim.description import Course, Forecast, Update
from hf_clm.optim.wrappers import inner_optimizer, inner_scheduler
from hf_clm.system import console


def record_step(
    state: TrainerState,
    optimizer: Optimizer,
    scheduler: LRScheduler,
    *,
    schedule_setting: str | None = None,
    decayed: str = "some parameters",
) -> None:
    """Add the step that is about to be taken, unless another callback has.

    `decayed` names the parameters with weight decay, in case that not all have it.
    """
    optimizer = inner_optimizer(optimizer)
    course = _course(state)
    is_recorded = course is not None and course.last.step > state.global_step
    if is_recorded or optimizer.param_groups[0].get("lr") is None:
        return
    update = Update.of(optimizer, state.global_step + 1)
    course = course.followed_by(update) if course else Course(update, update, update)
    decayed = description.decayed_parameters(optimizer, if_not_all=decayed)
    run_state(state)["recipe"] = {
        "course": [list(update) for update in course],
        "optimizer": description.describe_optimizer(type(optimizer).__name__, optimizer, course, decayed),
        "schedule": description.schedule_name(inner_scheduler(scheduler), schedule_setting),
    }


def in_words(state: TrainerState) -> dict[str, str]:
    """The model card's rows. There are none before the first step."""
    course = _course(state)
    if course is None:
        return {}
    record = run_state(state)["recipe"]
    schedule = f"{record['schedule']}, {description.describe_rates(course)}"
    for jump in run_state(state).get("rate_jumps", []):
        schedule += f"; changed on resuming, {jump}"
    return {"Optimizer": record["optimizer"], "Schedule": schedule}


def announce_jump(forecast: Forecast, state: TrainerState) -> str | None:
    """Returns the jump in words, if the schedule gives a past step another rate than the one that it was taken at."""
    before = latest_update(state)
    if before is None or forecast.follows_scores or _same_rate(forecast.scheduled(before.step), before):
        return None
    after = forecast.next
    jump = f"from {before.rate:.4g} at step {before.step:,} to {after.rate:.4g} at step {after.step:,}"
    console.note(f"on the new schedule the learning rate jumps {jump}.")
    return jump


def _course(state: TrainerState) -> Course | None:
    record = run_state(state).get("recipe")
    if record is None:
        return None
    return Course._make(Update._make(update) for update in record["course"])


def latest_update(state: TrainerState) -> Update | None:
    if course := _course(state):
        return course.last
    branch = run_state(state).get("branch")
    if branch and branch["last_rate"] is not None:  # The branch has taken no step of its own.
        return Update(branch["step"], branch["last_rate"], None)
    # A stock Trainer's checkpoint, or one of an earlier release, has only its logs.
    for entry in reversed(state.log_history):
        if "learning_rate" in entry:
            return Update(int(entry["step"]), entry["learning_rate"], None)
    return None


def _same_rate(one: Update, other: Update) -> bool:
    return f"{one.rate:.4g}" == f"{other.rate:.4g}"
