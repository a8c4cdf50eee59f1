"""The config of a run's new adapters, from its options, checked against the model's layers."""

import copy
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_clm.config.arguments import PEFTS_OWN_TARGETS, ModelArguments
from hf_clm.errors import UserError, first_line, suggestion
from hf_clm.model import peft_configs
from hf_clm.model.anatomy import has_tied_head, vocabulary_layers
from hf_clm.system import console

if TYPE_CHECKING:
    from peft import LoraConfig, PeftConfig

ALL_LINEAR = "all-linear"  # peft's name for every linear layer but the head
_NAMES = re.compile(r"[\w.,-]+")  # any other single target is a regular expression


def config_for(model: PreTrainedModel, options: ModelArguments, new_token_ids: Sequence[int]) -> "PeftConfig":
    config: PeftConfig
    if options.peft_config:
        config = peft_configs.from_setting(options.peft_config)
        config.revision = options.model_revision
        _check_layers(model, config, prefix="peft_config: ")
    else:
        config = _lora_config(model, options)
        _check_layers(model, config, prefix="lora_")
    if options.quantizes and peft_configs.changes_the_base(config):
        raise UserError(
            "peft_config: this init_lora_weights changes the base model's weights, which quantized ones do not allow. "
            "Choose another, or do not quantize."
        )
    if new_token_ids:
        _train_new_tokens(model, config, list(new_token_ids))
    elif config.peft_type == "TRAINABLE_TOKENS" and not getattr(config, "token_indices", None):
        raise UserError("peft_config: TRAINABLE_TOKENS has no token to train. Give token_indices, or add_tokens.")
    return config


def _lora_config(model: PreTrainedModel, options: ModelArguments) -> "LoraConfig":
    from peft import LoraConfig

    assert options.lora_r is not None
    config = LoraConfig(
        task_type=peft_configs.TASK,
        r=options.lora_r,
        lora_alpha=options.lora_alpha or 2 * options.lora_r,  # type: ignore[arg-type]  # peft takes a float too
        lora_dropout=options.lora_dropout,
        use_dora=options.use_dora,
        use_rslora=options.use_rslora,
        modules_to_save=names_in(options.lora_modules_to_save) or None,
        revision=options.model_revision,
    )
    _set_targets(model, config, options.lora_target_modules or [ALL_LINEAR])
    if options.lora_target_parameters:
        config.target_parameters = [*(config.target_parameters or []), *names_in(options.lora_target_parameters)]
    return config


def names_in(entries: list[str] | None) -> list[str]:
    """A flag may give several as a,b."""
    return ",".join(entries).split(",") if entries else []


def _set_targets(model: PreTrainedModel, config: "LoraConfig", entries: list[str]) -> None:
    """`entries` are those of lora_target_modules."""
    targets = names_in(entries)
    if len(entries) == 1 and not _NAMES.fullmatch(entries[0]):
        config.target_modules = entries[0]
    elif PEFTS_OWN_TARGETS in targets:
        if len(targets) > 1:
            raise UserError(f"lora_target_modules: {PEFTS_OWN_TARGETS} stands alone. Name each layer, or only that.")
        config.target_modules = None
    elif ALL_LINEAR in targets:
        others = [target for target in targets if target != ALL_LINEAR]
        _check_targets(model, others, "lora_target_modules")
        if others:
            console.note(
                f"lora_target_modules: {', '.join(others)} has no effect beside {ALL_LINEAR}. Name each layer."
            )
        config.target_modules = ALL_LINEAR
    else:
        # peft takes the stacked weights of experts under another key, since they are no layers.
        stacked = [target for target in targets if _names_stacked_weights(model, target)]
        config.target_parameters = stacked or None
        config.target_modules = set(targets) - set(stacked)  # type: ignore[assignment]  # as peft keeps them


def _names_stacked_weights(model: nn.Module, target: str) -> bool:
    stacked_names = [name for name, parameter in model.named_parameters() if parameter.ndim == 3]
    return _names_any(target, stacked_names) and not _names_any(target, _module_names(model))


def _module_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_modules()]


def _names_any(target: str, names: Iterable[str]) -> bool:
    return any(name == target or name.endswith(f".{target}") for name in names)


# peft ignores a misspelt name as long as another one matches.


def _check_layers(model: PreTrainedModel, config: "PeftConfig", *, prefix: str) -> None:
    """`prefix` turns a key of peft's into the one that the user wrote."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    targets_key, saved_key = f"{prefix}target_modules", f"{prefix}modules_to_save"
    targets = getattr(config, "target_modules", None)
    if isinstance(targets, str):
        try:
            re.compile(targets)
        except re.error as error:
            raise UserError(f"{targets_key}: {targets!r} is no list of names, and no regex: {error}.") from error
    elif targets:
        converted = copy.deepcopy(config)
        try:  # peft also knows the names that the layers of experts had before they were stacked
            convert_peft_config_for_transformers(converted, model, None)
        except ValueError as error:
            raise UserError(f"{targets_key}: {first_line(error)}. Name both.") from error
        _check_targets(model, sorted(converted.target_modules), targets_key)  # type: ignore[attr-defined]

    parameter_names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for name in getattr(config, "target_parameters", None) or []:
        if not _names_any(name, parameter_names):
            hint = suggestion(name, sorted({".".join(known.split(".")[-2:]) for known in parameter_names}))
            raise UserError(f"{prefix}target_parameters: the model has no parameter {name!r}.{hint}")

    saved = getattr(config, "modules_to_save", None) or []
    if isinstance(saved, str):
        raise UserError(f"{saved_key} must be a list, as in [{saved}].")
    module_names = _module_names(model)
    for name in saved:
        if not _names_any(name, module_names):
            choices = _last_names_of_layers(model, dimensions=(1, 2))
            hint = suggestion(name, choices) or f" It has {', '.join(choices)}."
            raise UserError(f"{saved_key}: the model has no module {name!r}.{hint}")


def _check_targets(model: nn.Module, targets: Iterable[str], key: str) -> None:
    module_names = _module_names(model)
    for target in targets:
        if not _names_any(target, module_names):
            stacked = {name.rpartition(".")[2] for name, value in model.named_parameters() if value.ndim == 3}
            choices = sorted({*_last_names_of_layers(model, dimensions=(2,)), *(stacked - {"weight"})})
            raise UserError(f"{key}: the model has no layer {target!r}. It has {', '.join(choices)}.")


def _last_names_of_layers(model: nn.Module, dimensions: Collection[int]) -> list[str]:
    """Of those whose weight has one of these numbers of dimensions."""
    names = set()
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if isinstance(weight, torch.Tensor) and weight.ndim in dimensions:
            names.add(name.rpartition(".")[2])
    return sorted(names)


# New tokens


def changed_vocabulary_layers(model: PreTrainedModel, config: "PeftConfig") -> list[str]:
    """The names of those, of the embeddings and the head, that the config adapts or trains in full."""
    from peft.tuners.tuners_utils import check_target_module_exists

    saved = getattr(config, "modules_to_save", None) or []
    targets = getattr(config, "target_modules", None)
    layer_names = list(vocabulary_layers(model))
    changed = []
    for name in layer_names:
        is_saved = any(f".{entry}." in f".{name}." for entry in saved)  # by its own name, or a parent's
        with warnings.catch_warnings(action="ignore"):
            is_target = targets not in (None, ALL_LINEAR) and bool(check_target_module_exists(config, name))
        if is_saved or is_target:
            changed.append(name)
    if changed and has_tied_head(model) and getattr(config, "ensure_weight_tying", False):
        return layer_names
    return changed


def _train_new_tokens(model: PreTrainedModel, config: "PeftConfig", token_ids: list[int]) -> None:
    """Where no adapter reaches their rows anyway, peft's trainable tokens hold and train those rows alone."""
    from peft import LoraConfig, TrainableTokensConfig

    layer_names = list(vocabulary_layers(model))
    if isinstance(config, TrainableTokensConfig):
        config.token_indices = sorted({*config.token_indices, *token_ids})
        config.target_modules = layer_names[:1] if has_tied_head(model) else layer_names
        return

    changed = changed_vocabulary_layers(model, config)
    unchanged = [name for name in layer_names if name not in changed]
    if not unchanged:
        return
    embeddings_name = layer_names[0]
    # peft would extend the embeddings' trainable tokens to a tied head, which is then wrapped twice.
    clashes_with_the_head = has_tied_head(model) and unchanged == [embeddings_name]
    if clashes_with_the_head or config.peft_type != "LORA":
        raise UserError(
            f"add_tokens: peft cannot train single rows of {' and '.join(unchanged)} beside these adapters. "
            f"Add {' and '.join(name.rpartition('.')[2] for name in unchanged)} to the modules to save."
        )
    assert isinstance(config, LoraConfig)
    if has_tied_head(model):
        unchanged = unchanged[:1]  # a tied head follows the embeddings
    stated = config.trainable_token_indices or {}
    by_layer = dict(stated) if isinstance(stated, dict) else {embeddings_name: stated}
    for name in unchanged:
        key = next((key for key in by_layer if _names_any(key, [name])), name)
        by_layer[key] = sorted({*by_layer.get(key, []), *token_ids})
    config.trainable_token_indices = by_layer
