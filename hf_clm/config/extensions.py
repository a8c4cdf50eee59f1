"""The ways in which a user has extended a trainer, as far as they bear on what we may do in its place."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn
from transformers import Trainer, TrainerCallback

from hf_clm.system import internals

_OUR_MODULES = ("hf_clm.", "transformers.")


@dataclass(frozen=True)
class Extensions:
    """Each text names the user's extension of that kind, as messages show it."""

    loss: str | None = None  # computes the loss, from the batch as collated and the model's ordinary outputs
    training_step: str | None = None
    prediction_step: str | None = None
    loader: str | None = None  # chooses the training batches
    optimizer: str | None = None
    gradient_reader: str | None = None  # a callback that expects the gradient to be clipped when it is called

    @classmethod
    def of(
        cls,
        trainer: Trainer,
        model: nn.Module,
        callbacks: Iterable[TrainerCallback | type],
        arguments: Mapping[str, object],
    ) -> "Extensions":
        """`model` is the one inside any adapters.

        `arguments` holds the values that the trainer has, or is being made with, under its constructor's names.
        """
        loss = overridden(trainer, "compute_loss", "_prepare_inputs")
        if loss is None and arguments.get("compute_loss_func"):
            loss = "your compute_loss_func"
        if loss is None and _overrides_a_stock_forward(model):
            loss = "your model's forward"
        if loss is None and _has_own_loss_function(model):
            loss = "your model's loss_function"
        optimizer = overridden(trainer, "create_optimizer", "get_optimizer_cls_and_kwargs")
        if arguments.get("optimizer_cls_and_kwargs"):
            optimizer = "your optimizer_cls_and_kwargs"
        has_reader = any(overridden(callback, "on_pre_optimizer_step") for callback in callbacks)
        return cls(
            loss=loss,
            training_step=overridden(trainer, "training_step"),
            prediction_step=overridden(trainer, "prediction_step"),
            loader=overridden(trainer, "get_train_dataloader", "_get_train_sampler"),
            optimizer=optimizer,
            gradient_reader="your on_pre_optimizer_step" if has_reader else None,
        )

    @staticmethod
    def has_own_sampler(trainer: Trainer) -> bool:
        """Only Trainer's own loader asks for a sampler."""
        return overridden(trainer, "_get_train_sampler") is not None

    @property
    def training_loss(self) -> str | None:
        """What returns the loss that is to be logged."""
        return self.loss or self.training_step

    @property
    def evaluation_loss(self) -> str | None:
        return self.loss or self.prediction_step

    @property
    def micro_batch_reader(self) -> str | None:
        """What may compute over a whole micro-batch, so that each must hold the samples that Trainer's would."""
        return self.loss or self.training_step or self.loader


def _overrides_a_stock_forward(model: nn.Module) -> bool:
    """People subclass one of transformers' models to change the loss that it returns for `labels`."""
    owners = [owner for owner in type(model).__mro__ if "forward" in vars(owner)]
    is_stock = [owner.__module__.startswith("transformers.models.") for owner in owners]
    return any(is_stock) and not is_stock[0]


def _has_own_loss_function(model: nn.Module) -> bool:
    function = internals.own_loss_function(model)
    return function is not None and not getattr(function, "__module__", "").startswith(_OUR_MODULES)


def overridden(subject: object, *methods: str) -> str | None:
    """The first of these methods that a class of the user's defines, or that was set on the object itself."""
    classes = subject.__mro__ if isinstance(subject, type) else type(subject).__mro__
    owners = [owner for owner in classes if not owner.__module__.startswith(_OUR_MODULES)]
    for method in methods:
        set_on_object = not isinstance(subject, type) and method in vars(subject)
        if set_on_object or any(method in vars(owner) for owner in owners):
            return f"your {method}"
    return None
