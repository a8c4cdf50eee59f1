"""config_overrides: the named settings change, with what is derived from them, and nothing else does."""

import copy
import itertools
import json
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from hf_clm.config.overrides import literal
from hf_clm.errors import UserError, first_line, raise_all, suggestion
from hf_clm.model import rope
from hf_clm.system import console

TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_ALWAYS_KNOWN = ("tie_word_embeddings", "head_dim", *TOKEN_KEYS)
# What configs of transformers 4 had. No model of transformers 5 reads them unless its config still declares them.
_DROPPED = (
    *("n_ctx", "add_cross_attention", "cross_attention_hidden_size", "is_decoder", "tie_encoder_decoder"),
    *("decoder_start_token_id", "sep_token_id", "finetuning_task", "prefix", "task_specific_params", "pruned_heads"),
    *("tokenizer_class", "torchscript", "use_bfloat16", "tf_legacy_loss", "position_embedding_type"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
    *("classifier_dropout", "hidden_activation", "num_logits_to_keep", "aux_loss_alpha", "seq_aux", "untie_r"),
)


def applied(config: PreTrainedConfig, overrides: dict[str, Any], from_defaults: bool) -> PreTrainedConfig:
    """Built anew and not patched, so that values derived from the changed ones, such as head_dim, follow."""
    if not overrides:
        return config
    changes = _checked(config, overrides)
    for key, value in changes.items():
        if isinstance(inner := _read(config, key), PreTrainedConfig) and isinstance(value, dict):
            changes[key] = applied(inner, value, from_defaults).to_dict()
    try:
        base = {} if from_defaults else _without_derived(config, changes)
        changes = rope.translated(config, changes)
        result = type(config).from_dict({**base, **changes})
    except UserError:
        raise
    except Exception as error:  # config classes validate with error types of their own
        raise UserError(f"config_overrides: {first_line(error)}. Correct the values.") from error
    for key, value in changes.items():
        if isinstance(value, int | float) and (taken := _read(result, key, value)) != value:
            console.note(f"config_overrides: {key} has no effect: {config.model_type} sets it to {taken} itself.")
    rope.check_types(config, result)
    result.name_or_path = config.name_or_path
    return result


def as_first_released(config: PreTrainedConfig, overrides: dict[str, Any], from_defaults: bool) -> PreTrainedConfig:
    """For stored runs: rope_scaling once replaced all the rotary settings, and layer_types followed only the depth."""
    changes = _checked(config, overrides)
    base = {} if from_defaults else _without_derived(config, changes)
    base.pop("layer_types", None)
    if not from_defaults and "num_hidden_layers" not in changes and getattr(config, "layer_types", None):
        base["layer_types"] = config.layer_types
    if "rope_theta" in changes and isinstance(base.get("rope_parameters"), dict):
        base["rope_parameters"] = {**base["rope_parameters"], "rope_theta": changes.pop("rope_theta")}
    result = type(config).from_dict(copy.deepcopy({**base, **changes}))
    result.name_or_path = config.name_or_path
    return result


def _read(config: PreTrainedConfig, key: str, default: object = None) -> object:
    """A value that may differ by layer cannot be read as an attribute."""
    return vars(config)[key] if key in vars(config) else getattr(config, key, default)


def _checked(config: PreTrainedConfig, overrides: dict[str, Any]) -> dict[str, Any]:
    """The overrides under the config's own names and in its types, less those that have no effect."""
    known = [*config.to_dict(), *config.attribute_map, *_ALWAYS_KNOWN, *rope.keys_of(config)]
    changes, problems = {}, []
    for key, value in overrides.items():
        before = _read(config, key)
        if key in ("rope_theta", "rope_scaling") and not rope.keys_of(config) and key not in known:
            console.note(f"config_overrides: {key} has no effect: {config.model_type} has no such rotary embeddings.")
        elif key not in known and not hasattr(config, key):
            if reason := _why_gone(key):
                console.note(f"config_overrides: {key} {reason}.")
            else:
                problems.append(
                    f"config_overrides: {config.model_type} has no setting {key!r}.{suggestion(key, known)}"
                )
            continue
        elif key == "n_ctx" and not hasattr(type(config), key):  # published config.json files still have it
            console.note(f"config_overrides: {key} {_why_gone(key)}.")
        if isinstance(before, int | float):
            value = literal(value) if isinstance(value, str) else value
            if isinstance(value, str):
                problems.append(f"config_overrides: {key} must be like {json.dumps(before)}, not {value!r}.")
            elif isinstance(before, float) and type(value) is int:
                value = float(value)
        changes[config.attribute_map.get(key, key)] = copy.deepcopy(value)
    raise_all(problems)
    return changes


def _why_gone(key: str) -> str | None:
    if key == "gradient_checkpointing":
        return "is now the setting activation_checkpointing"
    if key == "n_ctx":
        return "has no effect: the context's length is max_position_embeddings"
    if key in _DROPPED:
        return "has no effect: transformers 5 dropped it"
    if key in GenerationConfig().to_dict():
        return "has no effect: transformers 5 keeps it in generation_config.json"
    return None


def _without_derived(config: PreTrainedConfig, changes: dict[str, Any]) -> dict[str, Any]:
    """The config's values, with those that follow from others brought up to date or left to be derived again."""
    base = config.to_dict()
    sizes = [config.attribute_map.get(key, key) for key in ("hidden_size", "num_attention_heads")]
    width, heads = (base.get(key) for key in sizes)
    if isinstance(width, int) and isinstance(heads, int) and heads and base.get("head_dim") == width // heads:
        width, heads = (changes.get(key, base[key]) for key in sizes)
        base["head_dim"] = width // max(1, heads)
    layers = changes.get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    if kinds := base.get("layer_types"):
        others = {key: value for key, value in base.items() if key != "layer_types"}
        if getattr(type(config).from_dict(copy.deepcopy(others)), "layer_types", None) == kinds:
            return others
        if isinstance(layers, int):  # a pattern of the model's own, which is cut or repeated
            base["layer_types"] = list(itertools.islice(itertools.cycle(kinds), max(0, layers)))
    return base
