"""Adapters through peft: adding new ones, going on with a saved one, and merging one in before training."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import torch
import xxhash
from torch import nn
from transformers import PreTrainedModel, set_seed

from hf_clm.config.arguments import PEFTS_OWN_TARGETS, ModelArguments
from hf_clm.errors import UserError, first_line, missing_package, raise_all
from hf_clm.model import adapter_config, peft_configs
from hf_clm.model.adapter_files import ADAPTER_CONFIG
from hf_clm.model.anatomy import has_tied_head, plain_name, vocabulary_layers
from hf_clm.model.merging import merge_in_place
from hf_clm.model.origin import EarlierAdapter, ModelOrigin
from hf_clm.model.saved_adapter import SavedAdapter
from hf_clm.system import console, disk
from hf_clm.system.device import is_out_of_memory

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel


class BaseModelOptions(TypedDict):
    """The fields of ModelArguments that load an adapter's base model."""

    model_name_or_path: str
    model_revision: str | None


class NeedsWeights(Exception):
    """These adapters start from the model's values, so a skeleton cannot have them."""


def add_adapters(
    model: PreTrainedModel, options: ModelArguments, seed: int | None, *, new_token_ids: Sequence[int] = ()
) -> "PeftModel":
    """Without a `seed`, the adapters get no weights, as suits a model that has none."""
    config = adapter_config.config_for(model, options, new_token_ids)
    _note_what_to_expect(model, config)
    try:
        return _with_adapters(model, config, seed)
    except Exception as error:  # each method does arithmetic on whatever its config holds
        if isinstance(error, NeedsWeights) or is_out_of_memory(error):
            raise
        if options.peft_config:
            raise UserError(f"peft_config does not fit the model: {first_line(error)}. Correct it.") from error
        raise UserError(_explain_lora_failure(options, error)) from error


def _explain_lora_failure(options: ModelArguments, error: Exception) -> str:
    cause = first_line(error)
    if "modules_to_save" in cause:
        return f"lora_modules_to_save: {cause}. Name modules that have no adapter, and not lists of them."
    if "ParamWrapper" in cause:  # peft's class for an adapter on the stacked weights of experts
        return (
            f"peft cannot adapt the stacked weights of experts with these settings: {cause}. "
            "Change that setting, or name only the attention's layers in lora_target_modules."
        )
    if options.lora_target_modules == [PEFTS_OWN_TARGETS]:
        return "lora_target_modules: peft has no choice of its own for this model. Name its layers, or all-linear."
    return f"lora_target_modules: {cause}. Name linear layers."


def _with_adapters(model: PreTrainedModel, config: "PeftConfig", seed: int | None) -> "PeftModel":
    from peft import PeftModel, get_peft_model

    empty = seed is None
    if seed is not None:
        set_seed(seed)
    elif peft_configs.changes_the_base(config):  # Such a start reads the weights.
        config.init_lora_weights = True  # type: ignore[attr-defined]
    with _without_warning_of_ties():
        if empty:  # The model itself will give the same warnings.
            warnings.simplefilter("ignore")
        try:
            adapted = get_peft_model(model, config, low_cpu_mem_usage=empty)
        except (NotImplementedError, RuntimeError, TypeError) as error:
            if empty and "meta" in str(error).lower():
                raise NeedsWeights from error
            raise
    assert isinstance(adapted, PeftModel)
    return adapted


@contextmanager
def _without_warning_of_ties() -> Iterator[None]:
    """peft warns that a merge may go wrong for a tied head, which ours does not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*tie_word_embeddings=True")
        yield


def _note_what_to_expect(model: PreTrainedModel, config: "PeftConfig") -> None:
    stays_tied = config.peft_type == "TRAINABLE_TOKENS" or getattr(config, "ensure_weight_tying", False)
    if has_tied_head(model) and not stays_tied and adapter_config.changed_vocabulary_layers(model, config):
        console.note(
            "the embeddings and the head share one weight, and peft trains them apart, so the final model has two. "
            "To keep them one, use peft_config with ensure_weight_tying."
        )
    if config.peft_type == "ADALORA":
        console.note(
            "AdaLoRA keeps init_r on every layer and leaves orth_reg_weight out of the loss, since a run does not "
            "reallocate ranks."
        )


def with_adapter_continued(
    model: PreTrainedModel, saved: SavedAdapter, options: ModelArguments, seed: int | None
) -> "PeftModel":
    """The result computes what the saved adapter does, and trains the same weights. `seed` is as above."""
    from peft import PeftModel

    config = saved.config()
    config.base_model_name_or_path = model.name_or_path or None
    config.revision = options.model_revision
    try:
        if seed is None:
            return _with_adapters(model, config, seed)
        set_seed(seed)
        with _without_warning_of_ties():
            return PeftModel.from_pretrained(
                model, saved.folder, config=config, is_trainable=True, torch_device="cpu", strict_adapter_check="error"
            )
    except Exception as error:  # peft and safetensors raise errors of many classes
        if isinstance(error, NeedsWeights) or is_out_of_memory(error):
            raise
        raise UserError(
            f"adapter_name_or_path: {saved.name} does not fit the model: {first_line(error)}. "
            "Give the model that it was trained on as model_name_or_path, with the same config_overrides."
        ) from error


def origin_with_adapters(
    model: nn.Module, origin: ModelOrigin, continued: SavedAdapter | None, *, trained_tokens: int
) -> ModelOrigin:
    """For a model that has just got its adapters, which train the rows of this many of the added tokens."""
    carried = set(origin.carried_weights)
    if origin.earlier_adapter:
        _note_large_adapters(origin.earlier_adapter)
        _check_head_can_stay_untied(model, origin.earlier_adapter)
    if continued:
        # A weight of the base has the same name in the file as in the model, and an adapter's has another.
        carried |= {plain_name(name) for name in model.state_dict() if name in continued.shapes}
        origin = dataclasses.replace(origin, continued_adapter=continued.name)
    if origin.added_tokens:
        for name, layer in vocabulary_layers(model).items():
            carried.add(f"{name}.bias")
            if not _has_trainable_tokens(layer) or trained_tokens < len(origin.added_tokens):
                carried.add(f"{name}.weight")
    return dataclasses.replace(origin, carried_weights=frozenset(carried))


def _has_trainable_tokens(layer: nn.Module) -> bool:
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    return any(isinstance(module, TrainableTokensLayer) for module in layer.modules())


def _check_head_can_stay_untied(model: nn.Module, earlier: EarlierAdapter) -> None:
    """The saved adapters will untie the base's head as a module to save, and peft allows it no other adapter."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    embeddings, *heads = vocabulary_layers(model).values()
    head_is_adapted = any(isinstance(module, BaseTunerLayer) for head in heads for module in head.modules())
    if earlier.untied_head and (head_is_adapted or _has_trainable_tokens(embeddings)):
        raise UserError(
            f"model_name_or_path: {earlier.folder} unties the head from the embeddings, so new adapters on those two "
            "would not load onto its base. Start from a merged model."
        )


def base_model_options(name: str | None) -> BaseModelOptions | None:
    """If `name` is a folder with an adapter alone, the options that load its base model."""
    if not name:
        return None
    folder = Path(name).expanduser()
    if not (folder / ADAPTER_CONFIG).is_file() or (folder / "config.json").exists():
        return None
    raise_all(missing_package("peft", f"the adapter {name}"))
    config = disk.read_json(folder / ADAPTER_CONFIG)
    peft_configs.refuse_imports(config, f"model_name_or_path {name}")
    return BaseModelOptions(model_name_or_path=config["base_model_name_or_path"], model_revision=config.get("revision"))


def with_adapter_merged(model: PreTrainedModel, folder: str) -> tuple[PreTrainedModel, EarlierAdapter]:
    """Also returns how the result differs from its base, since an adapter that is trained on it must carry that."""
    from peft import PeftModel

    digests_before = _weight_digests(model)
    head_was_tied = has_tied_head(model)
    try:
        merged = merge_in_place(PeftModel.from_pretrained(model, Path(folder).expanduser()))
    except Exception as error:  # peft and safetensors raise errors of many classes
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"model_name_or_path: the adapter {folder} cannot be merged into its base: {first_line(error)}. "
            "Name a whole model."
        ) from error
    merged.requires_grad_()  # peft has frozen it
    changed = [name for name, digest in _weight_digests(merged).items() if digest != digests_before.get(name)]
    untied_head = head_was_tied and not has_tied_head(merged)
    return merged, EarlierAdapter(folder, changed_weights=frozenset(changed), untied_head=untied_head)


def _weight_digests(model: PreTrainedModel) -> dict[str, int]:
    return {
        name: xxhash.xxh3_64_intdigest(value.flatten().view(torch.uint8).numpy().data)
        for name, value in model.state_dict().items()
    }


def _note_large_adapters(earlier: EarlierAdapter) -> None:
    changed = console.plural(len(earlier.changed_weights), "weight")
    console.note(
        f"each saved adapter also holds the {changed} that {earlier.folder} changed, so it is large. "
        "For small ones, go on training that adapter with adapter_name_or_path, or start from a merged model."
    )
