"""What every part of the tuned path is given, what it may change, and what it must say about itself."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig

from hf_clm.backends.backend import Backend
from hf_clm.config.extensions import Extensions
from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.data.sampling.workload import Workload
from hf_clm.model.anatomy import language_model
from hf_clm.speed.micro_batches import MicroBatchPlan
from hf_clm.speed.objective import Objective
from hf_clm.speed.probe import Probe
from hf_clm.system.device import Device


@dataclass(frozen=True)
class Setup:
    """The run that is being tuned."""

    model: nn.Module
    args: ClmTrainingArguments
    recipe: Recipe
    backend: Backend
    workload: Workload
    extensions: Extensions = dataclasses.field(default_factory=Extensions)
    probe: Probe | None = None  # None when planning without weights
    stored_plan: MicroBatchPlan | None = None  # how an earlier start of the run cut its steps

    @property
    def device(self) -> Device:
        return self.recipe.device

    @property
    def recomputes(self) -> bool:
        """Whether the user has asked for activation checkpointing."""
        return bool(self.args.activation_checkpointing) or self.backend.recomputes_activations

    @property
    def config(self) -> PreTrainedConfig:
        return language_model(self.model).config

    @property
    def share(self) -> int:
        """The samples of one step on one process."""
        return self.recipe.share


@dataclass(frozen=True)
class Tuning:
    """The tuned path, as far as it has been turned on."""

    objective: Objective
    micro_batch_plan: MicroBatchPlan
    may_regroup: bool = False  # the result does not depend on which of a step's samples share a micro-batch
    clips_in_step: bool = False
    uses_every_weight: bool = False  # so DDP need not search each pass for unused ones
    speed_ups: tuple[tuple["SpeedUp", str], ...] = ()  # those that are on, each with its words in the plan

    @property
    def labels(self) -> list[str]:
        return [label for _, label in self.speed_ups if label]

    def with_objective(self, **changes: object) -> "Tuning":
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, **changes))  # type: ignore[arg-type]

    def with_layout(self, **changes: object) -> "Tuning":
        return self.with_objective(layout=dataclasses.replace(self.objective.layout, **changes))  # type: ignore[arg-type]


class SpeedUp(ABC):
    name: str  # in messages, and what it reports to `usage`
    why_idle = "the model did not call it"  # the likely reason, should it be on and not run

    def obstacle(self, extensions: Extensions) -> str | None:
        """Why it cannot serve a trainer that the user has extended in these ways."""
        return None

    @abstractmethod
    def applies(self, tuning: Tuning, setup: Setup) -> bool:
        """Whether to try it, on top of the parts that are on so far."""

    @abstractmethod
    def turn_on(self, tuning: Tuning, setup: Setup) -> Tuning:
        """Any error but a UserError leaves the part off, and is shown as the reason."""

    @abstractmethod
    def label(self, tuning: Tuning, setup: Setup) -> str:
        """Its words in the plan, once it is on. With none, the plan leaves it out."""

    def ran(self, tuning: Tuning, reported: set[str]) -> bool:
        """`reported` holds the names that `usage` was given during the steps."""
        return self.name in reported


class Unavailable(Exception):
    """A part that the user would expect cannot serve this run."""
