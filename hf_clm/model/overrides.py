"""config_overrides: the named settings change, with what is derived from them, and nothing else does."""

import copy
import itertools
import json

from transformers import GenerationConfig, PreTrainedConfig

from hf_clm.config.overrides import literal
from hf_clm.errors import UserError, first_line, raise_all, suggestion
from hf_clm.model import rope
from hf_clm.system import console
from hf_clm.system.types import Json, JsonObject

TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_ALWAYS_KNOWN = ("tie_word_embeddings", "head_dim", *TOKEN_KEYS)
# What configs of transformers 4 had. No model of transformers 5 reads them unless its config still declares them.
_DROPPED_KEYS = (
    "add_cross_attention",
    "aux_loss_alpha",
    "classifier_dropout",
    "cross_attention_hidden_size",
    "decoder_start_token_id",
    "finetuning_task",
    "hidden_activation",
    "is_decoder",
    "num_logits_to_keep",
    "position_embedding_type",
    "prefix",
    "pruned_heads",
    "sep_token_id",
    "seq_aux",
    "summary_activation",
    "summary_first_dropout",
    "summary_proj_to_labels",
    "summary_type",
    "summary_use_proj",
    "task_specific_params",
    "tf_legacy_loss",
    "tie_encoder_decoder",
    "tokenizer_class",
    "torchscript",
    "untie_r",
    "use_bfloat16",
)


def with_overrides(config: PreTrainedConfig, overrides: JsonObject, *, from_defaults: bool) -> PreTrainedConfig:
    """The config is built anew and not patched, so that derived values such as head_dim follow the changed ones.

    `from_defaults` says that `config` holds nothing but its class's defaults.
    """
    if not overrides:
        return config
    changes = _checked_changes(config, overrides)
    for key, value in changes.items():
        sub_config = _value_of(config, key)
        if isinstance(sub_config, PreTrainedConfig) and isinstance(value, dict):
            changes[key] = with_overrides(sub_config, value, from_defaults=from_defaults).to_dict()
    try:
        kept = {} if from_defaults else _values_to_keep(config, changes)
        changes = rope.merged_into_parameters(config, changes)
        result = type(config).from_dict(kept | changes)
    except UserError:
        raise
    except Exception as error:  # config classes validate with error types of their own
        raise UserError(f"config_overrides: {first_line(error)}. Correct the values.") from error
    _note_ignored_numbers(result, changes)
    rope.check_types(config, result)
    result.name_or_path = config.name_or_path
    return result


def as_first_released(config: PreTrainedConfig, overrides: JsonObject, *, from_defaults: bool) -> PreTrainedConfig:
    """`with_overrides` as the first release had it, for the stored runs that began then.

    There, rope_scaling replaced all the rotary settings, and layer_types followed only the depth.
    """
    changes = _checked_changes(config, overrides)
    kept = {} if from_defaults else _values_to_keep(config, changes)
    kept.pop("layer_types", None)
    layer_types = getattr(config, "layer_types", None)
    if layer_types and not from_defaults and "num_hidden_layers" not in changes:
        kept["layer_types"] = layer_types
    if "rope_theta" in changes and isinstance(kept.get("rope_parameters"), dict):
        kept["rope_parameters"] = {**kept["rope_parameters"], "rope_theta": changes.pop("rope_theta")}
    result = type(config).from_dict(copy.deepcopy(kept | changes))
    result.name_or_path = config.name_or_path
    return result


def _value_of(config: PreTrainedConfig, key: str, default: object = None) -> object:
    """transformers refuses to give a value that may differ by layer as an attribute, so we look in vars first."""
    if key in vars(config):
        return vars(config)[key]
    return getattr(config, key, default)


def _own_name(config: PreTrainedConfig, key: str) -> str:
    """The name under which this architecture stores a setting, such as GPT-2's n_embd for hidden_size."""
    return config.attribute_map.get(key, key)


def _checked_changes(config: PreTrainedConfig, overrides: JsonObject) -> JsonObject:
    """The overrides under the config's own names and in its types, without the keys that it lacks."""
    known_keys = [*config.to_dict(), *config.attribute_map, *_ALWAYS_KNOWN, *rope.keys_of(config)]
    changes = {}
    problems = []
    for key, value in overrides.items():
        if key in ("rope_theta", "rope_scaling") and key not in known_keys:
            console.note(f"config_overrides: {key} has no effect: {config.model_type} has no such rotary embeddings.")
        elif key not in known_keys and not hasattr(config, key):
            if explanation := _what_became_of(key):
                console.note(f"config_overrides: {key} {explanation}.")
            else:
                hint = suggestion(key, known_keys)
                problems.append(f"config_overrides: {config.model_type} has no setting {key!r}.{hint}")
            continue
        elif key == "n_ctx" and not hasattr(type(config), key):  # published config.json files still have it
            console.note(f"config_overrides: {key} {_what_became_of(key)}.")

        current = _value_of(config, key)
        if isinstance(current, int | float):
            value = _as_number_like(current, value)
            if isinstance(value, str):
                problems.append(f"config_overrides: {key} must be like {json.dumps(current)}, not {value!r}.")
        changes[_own_name(config, key)] = copy.deepcopy(value)
    raise_all(problems)
    return changes


def _as_number_like(current: float, value: Json) -> Json:
    """`value` in the type of `current`. Text that spells no value stays text."""
    if isinstance(value, str):
        value = literal(value)
    if isinstance(current, float) and type(value) is int:
        return float(value)
    return value


def _what_became_of(key: str) -> str | None:
    """For a key of transformers 4, the rest of a sentence that begins with it."""
    if key == "gradient_checkpointing":
        return "is now the setting activation_checkpointing"
    if key == "n_ctx":
        return "has no effect: the context's length is max_position_embeddings"
    if key in _DROPPED_KEYS:
        return "has no effect: transformers 5 dropped it"
    if key in GenerationConfig().to_dict():
        return "has no effect: transformers 5 keeps it in generation_config.json"
    return None


def _note_ignored_numbers(result: PreTrainedConfig, changes: JsonObject) -> None:
    for key, wanted in changes.items():
        if not isinstance(wanted, int | float):
            continue
        actual = _value_of(result, key, default=wanted)
        if actual != wanted:
            console.note(f"config_overrides: {key} has no effect: {result.model_type} sets it to {actual} itself.")


def _values_to_keep(config: PreTrainedConfig, changes: JsonObject) -> JsonObject:
    """The config's values, with those that follow from others brought up to date or left to be derived again."""
    values = config.to_dict()
    _update_head_dim(config, values, changes)
    _update_layer_types(config, values, changes)
    return values


def _update_head_dim(config: PreTrainedConfig, values: JsonObject, changes: JsonObject) -> None:
    """A head_dim that was the width divided by the number of heads stays so."""
    width_key = _own_name(config, "hidden_size")
    heads_key = _own_name(config, "num_attention_heads")
    width = values.get(width_key)
    heads = values.get(heads_key)
    if not isinstance(width, int) or not isinstance(heads, int) or heads == 0:
        return
    if values.get("head_dim") == width // heads:
        values["head_dim"] = changes.get(width_key, width) // max(1, changes.get(heads_key, heads))


def _update_layer_types(config: PreTrainedConfig, values: JsonObject, changes: JsonObject) -> None:
    """The class derives its own pattern again. A pattern of this model's own is cut or repeated to the new depth."""
    layer_types = values.get("layer_types")
    if not layer_types:
        return
    other_values = {key: value for key, value in values.items() if key != "layer_types"}
    derived = getattr(type(config).from_dict(copy.deepcopy(other_values)), "layer_types", None)
    depth = changes.get(_own_name(config, "num_hidden_layers"))
    if derived == layer_types:
        del values["layer_types"]
    elif isinstance(depth, int):
        values["layer_types"] = list(itertools.islice(itertools.cycle(layer_types), max(0, depth)))
