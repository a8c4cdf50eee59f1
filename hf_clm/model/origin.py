"""What exports and model cards need to know about a model as it was before training."""

import dataclasses
import weakref
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from hf_clm.model.anatomy import language_model


@dataclass(frozen=True)
class EarlierAdapter:
    """An adapter that was merged into the base model before training."""

    folder: str
    changed_weights: frozenset[str]
    untied_head: bool  # the merge gave the head a weight of its own, where it had shared the embeddings'


@dataclass(frozen=True)
class ModelOrigin:
    """Where a model came from, and how it was changed on its way to the trainer."""

    # A name on the hub or a folder. It is None for a model from scratch, and empty for an object without a name.
    base_name: str | None
    # A model that we loaded was built from its config. One that came as an object may have been changed by hand.
    loaded_by_us: bool = False
    # Trainer turns the config's use_cache off, and exports must have the model's own setting.
    use_cache: bool = True
    # The run has turned the config's output_router_logits on for its loss, and generating needs it off.
    router_logits_turned_on: bool = False
    embeddings_grown: bool = False
    earlier_adapter: EarlierAdapter | None = None
    continued_adapter: str | None = None  # the name of the saved adapter that the model's adapters began as
    added_tokens: tuple[str, ...] = ()  # those whose rows have been started from their pieces'
    # Frozen weights that differ from the base's for another reason than the above, and are saved with the adapters.
    carried_weights: frozenset[str] = frozenset()

    @classmethod
    def of(cls, model: nn.Module) -> "ModelOrigin":
        """For a model that no Trainer has been given yet, or that a ClmTrainer has finished with."""
        use_cache = getattr(language_model(model).config, "use_cache", True)
        return dataclasses.replace(cls.of_model_in_trainer(model), use_cache=use_cache)

    @classmethod
    def of_model_in_trainer(cls, model: nn.Module) -> "ModelOrigin":
        """For a model whose use_cache a Trainer has overwritten already. We assume that it was on, as it mostly is."""
        base = language_model(model)
        if base in _origins:
            return _origins[base]
        return cls(base_name=base.config.name_or_path)


class LoadedModel(NamedTuple):
    model: nn.Module
    origin: ModelOrigin


_origins: weakref.WeakKeyDictionary[nn.Module, ModelOrigin] = weakref.WeakKeyDictionary()


def remember_origin(model: nn.Module, origin: ModelOrigin) -> None:
    """Let `ModelOrigin.of` find `origin` if the user hands this model to a second run, or to a callback.

    Nothing in a model shows that its embeddings grew or that an adapter was merged into it. A second run that did not
    know would save adapters that give another model when they are loaded onto their base.
    """
    _origins[language_model(model)] = origin
