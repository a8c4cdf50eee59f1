"""OneCycle-linear and its beta1 cycle, as a function of the step."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler


class OneCycleLinear(LRScheduler):
    """From lr/25 up to lr over the first 1% of steps, then down to lr/250, while beta1 goes 0.95 → 0.85 → 0.95.

    Above 100 steps it equals torch's OneCycleLR with these settings. Below, where that one fails, it warms up for
    one step. `warmup_steps` replaces `pct_start`. `max_lr` defaults to the optimizer's own rate.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        *,
        max_lr: float | None = None,
        warmup_steps: int | None = None,
        cycle_beta1: bool = True,
        pct_start: float = 0.01,
        div_factor: float = 25.0,
        final_div_factor: float = 10.0,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
    ) -> None:
        self.optimizer, self.total_steps, self.cycle_beta1 = optimizer, total_steps, cycle_beta1
        self.base_lrs = [
            group.get("initial_lr", group["lr"]) if max_lr is None else max_lr for group in optimizer.param_groups
        ]
        self.first, self.last = 1 / div_factor, 1 / div_factor / final_div_factor
        self.momentum = max_momentum, base_momentum
        self.peak = pct_start * total_steps - 1 if warmup_steps is None else warmup_steps - 1
        if self.peak <= 0:
            self.peak = float(total_steps >= 3 and warmup_steps != 0)
        self.seek(0)

    def at(self, step: int) -> tuple[float, float]:
        """The share of the top rate, and beta1, for the update that follows `step` finished ones."""
        high, low = self.momentum
        if step < self.peak:
            risen = step / self.peak
            return self.first + (1 - self.first) * risen, high + (low - high) * risen
        fallen = min(1.0, (step - self.peak) / max(self.total_steps - 1 - self.peak, 1e-9))
        return 1 + (self.last - 1) * fallen, low + (high - low) * fallen

    def seek(self, step: int) -> None:
        self.last_epoch = step
        share, beta1 = self.at(step)
        for group, top in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["initial_lr"], group["lr"] = top, top * share
            if self.cycle_beta1 and "betas" in group:
                group["betas"] = (beta1, *group["betas"][1:])

    def step(self, epoch: int | None = None) -> None:
        self.seek(self.last_epoch + 1 if epoch is None else epoch)

    def get_lr(self) -> list[Any]:
        return [top * self.at(self.last_epoch)[0] for top in self.base_lrs]

    get_last_lr = get_lr

    def state_dict(self) -> dict[str, Any]:
        """Only the step, so that a resumed run can be longer or have another rate."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seek(state_dict["last_epoch"])


def align(scheduler: Any, step: int) -> None:
    """Trainer holds a schedule back on a step that loss scaling skips. Ours is a function of the step alone."""
    scheduler = getattr(scheduler, "scheduler", scheduler)
    if isinstance(scheduler, OneCycleLinear):
        scheduler.seek(step)


def restart(scheduler: Any, learning_rate: float) -> None:
    """A restored stock schedule brings its old rate, and the value that it had under the old length."""
    scheduler = getattr(scheduler, "scheduler", scheduler)
    if isinstance(scheduler, LambdaLR):
        if len(set(scheduler.base_lrs)) == 1:
            scheduler.base_lrs = [learning_rate] * len(scheduler.base_lrs)
        scheduler.last_epoch -= 1
        scheduler.step()
