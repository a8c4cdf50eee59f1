"""Keeping a branch's own optimizer settings and schedule while its trunk's optimizer state is loaded."""

import contextlib
import warnings

from hf_clm import schedule
from hf_clm.optim.wrappers import inner_optimizer, inner_scheduler
from hf_clm.system.attributes import replaced

# A group's other keys are state: its parameters, or what an optimizer counts and estimates there.
_SETTINGS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "momentum", "fused", "foreach")


class OwnSettings:
    """Make it just before the state is loaded, and call `put_back` afterwards. Both objects may be wrapped."""

    def __init__(self, optimizer: object, scheduler: object) -> None:
        self.optimizer = optimizer
        self.scheduler = inner_scheduler(scheduler)
        groups = inner_optimizer(optimizer).param_groups if optimizer is not None else []
        self.groups = [{key: group[key] for key in _SETTINGS if key in group} for group in groups]
        # DeepSpeed's optimizer does the clipping, and stores its limit. It lies under accelerate's wrapper.
        self.deepspeeds = getattr(optimizer, "optimizer", None)
        self.clipping_limit = getattr(self.deepspeeds, "clip_grad", None)
        # The stored state may be that of another kind of scheduler.
        self._ignoring_state = contextlib.ExitStack()
        self._ignoring_state.enter_context(replaced(self.scheduler, load_state_dict=lambda state: None))

    def release(self) -> None:
        self._ignoring_state.close()

    def put_back(self, step: int) -> None:
        """The schedule is then at this step."""
        self.release()
        for group, settings in zip(inner_optimizer(self.optimizer).param_groups, self.groups, strict=True):
            group.update(settings)
        if self.deepspeeds is not None and self.clipping_limit is not None:
            self.deepspeeds.clip_grad = self.clipping_limit
        if schedule.is_function_of_step(self.scheduler):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch expects the optimizer to have stepped first.
                schedule.move_to(self.scheduler, step + (schedule.deepspeeds_count(self.scheduler) or 0))
