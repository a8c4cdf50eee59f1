"""Overrides of the rotary embeddings. transformers 5 holds them in one mapping, which any override would replace."""

import copy
from typing import TypeAlias

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hf_clm.errors import UserError, suggestion
from hf_clm.system.types import Json, JsonObject

# transformers 4's names for single entries. Each architecture decides which of them it reads, and for which layers.
_OLD_NAMES = (
    "rope_theta",
    "partial_rotary_factor",
    "rotary_emb_base",
    "rotary_pct",
    "rope_local_base_freq",
    "global_rope_theta",
    "local_rope_theta",
)
_ENTRIES_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_TRIAL_VALUES = (0.5, 1.0)  # valid for each of the old names, and no architecture's theta

# The rotary parameters by type of layer. The only key is _ALL_LAYERS where the layers share one set.
_ByLayerType: TypeAlias = dict[str | None, JsonObject]
_ALL_LAYERS = None


def keys_of(config: PreTrainedConfig) -> list[str]:
    """The keys that an override may use. Empty for a model without rotary embeddings."""
    if not getattr(config, "rope_parameters", None):
        return []
    return ["rope_parameters", "rope_scaling", *_OLD_NAMES]


def merged_into_parameters(config: PreTrainedConfig, changes: JsonObject) -> JsonObject:
    """`changes`, with all that concerns the rotary embeddings merged into the config's own `rope_parameters`."""
    rotary_changes = {key: changes[key] for key in keys_of(config) if key in changes}
    if not rotary_changes:
        return changes
    parameters = copy.deepcopy(_parameters_of(config))
    for key, value in rotary_changes.items():
        if key in _OLD_NAMES:
            _set_by_old_name(config, parameters, key, value)
        else:
            _merge_mapping(config, parameters, key, value)
    # A few configs declare an old name themselves, and their models may read it.
    result = {key: value for key, value in changes.items() if key not in rotary_changes or key in config.to_dict()}
    result["rope_parameters"] = parameters.get(_ALL_LAYERS, parameters)
    return result


def check_types(before: PreTrainedConfig, after: PreTrainedConfig) -> None:
    """A config takes any rope_type, and the model then fails to build. One with its own code may know more of them."""
    if not keys_of(before) or hasattr(after, "auto_map"):
        return
    published_types = [entries.get("rope_type") for entries in _parameters_of(before).values()]
    known_types = ["default", *published_types, *ROPE_INIT_FUNCTIONS]
    for entries in _parameters_of(after).values():
        rope_type = entries.get("rope_type")
        if rope_type not in known_types:
            hint = suggestion(str(rope_type), ROPE_INIT_FUNCTIONS) or f" Choose from {', '.join(ROPE_INIT_FUNCTIONS)}."
            raise UserError(f"config_overrides: rope_type {rope_type!r} is not known to transformers.{hint}")


def _parameters_of(config: PreTrainedConfig) -> _ByLayerType:
    return _by_layer_type(config.rope_parameters)


def _by_layer_type(parameters: JsonObject) -> _ByLayerType:
    nested: _ByLayerType = {key: value for key, value in parameters.items() if isinstance(value, dict)}
    return nested or {_ALL_LAYERS: parameters}


def _set_by_old_name(config: PreTrainedConfig, parameters: _ByLayerType, key: str, value: Json) -> None:
    if not isinstance(value, int | float) or value <= 0:
        raise UserError(f"config_overrides: {key} must be a number above 0, not {value!r}.")
    for layer_type, entry in _entries_behind(config, key):
        parameters[layer_type][entry] = value


def _merge_mapping(config: PreTrainedConfig, parameters: _ByLayerType, key: str, value: Json) -> None:
    """`key` is rope_parameters or rope_scaling. An empty or null `value` turns the scaling off."""
    if not isinstance(value, dict | None):
        raise UserError(f"config_overrides: {key} must be a mapping, not {value!r}.")
    given = _by_layer_type(value or {})
    if _ALL_LAYERS in given:
        for layer_type in _scaled_layer_types(config):
            parameters[layer_type] = _merged(parameters[layer_type], given[_ALL_LAYERS], remove_scaling=not value)
    else:
        for layer_type, entries in given.items():
            remove_scaling = key == "rope_scaling" and not entries
            parameters[layer_type] = _merged(parameters.get(layer_type, {}), entries, remove_scaling=remove_scaling)


def _merged(current: JsonObject, given: JsonObject, *, remove_scaling: bool) -> JsonObject:
    """Another way of scaling replaces the old one's entries. Theta and the rotated share stay unless they are named."""
    rope_type = given.get("rope_type", given.get("type"))
    if rope_type is None and "factor" in given and current.get("rope_type") == "default":
        raise UserError('config_overrides: rope_scaling needs a type, as in {"rope_type": "linear", "factor": 2}.')
    changes_type = rope_type is not None and rope_type != current.get("rope_type")
    if remove_scaling or changes_type:
        current = {key: current[key] for key in _ENTRIES_BESIDE_SCALING if key in current}
    return current | given


def _parameters_from_only(config: PreTrainedConfig, key: str, value: Json) -> _ByLayerType:
    """What the architecture makes of one old key, in the absence of all other rotary settings."""
    other_values = {name: other for name, other in config.to_dict().items() if name not in keys_of(config)}
    return _parameters_of(type(config).from_dict(other_values | {key: value}))


def _entries_behind(config: PreTrainedConfig, old_name: str) -> list[tuple[str | None, str]]:
    """The layer types and entries that an old name stands for: those that change when it does."""
    first, second = (_parameters_from_only(config, old_name, value) for value in _TRIAL_VALUES)
    changed = []
    for layer_type, entries in first.items():
        for entry, value in entries.items():
            if value != second[layer_type].get(entry):
                changed.append((layer_type, entry))
    if changed:
        return changed
    if old_name in _ENTRIES_BESIDE_SCALING:  # GPT-NeoX has these entries, though its old names for them are others
        return [(layer_type, old_name) for layer_type in _parameters_of(config)]
    raise UserError(f"config_overrides: {config.model_type} has no setting {old_name!r}. Set it in rope_parameters.")


def _scaled_layer_types(config: PreTrainedConfig) -> list[str | None]:
    """The types of layers that scaling applies to. Those with a sliding window are often spared."""
    layer_types = list(_parameters_of(config))
    if layer_types == [_ALL_LAYERS]:
        return layer_types
    trial = _parameters_from_only(config, "rope_scaling", {"rope_type": "linear", "factor": 2.0})
    scaled = [layer_type for layer_type in layer_types if "factor" in trial.get(layer_type, {})]
    return scaled or layer_types
