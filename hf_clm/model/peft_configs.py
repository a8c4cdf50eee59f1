"""peft's configs: from a mapping, which may ask for no code and no file, and back to one."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hf_clm.config import files
from hf_clm.errors import UserError, first_line, suggestion
from hf_clm.system.types import Json, JsonObject

if TYPE_CHECKING:
    from peft import PeftConfig

TASK = "CAUSAL_LM"
# peft writes these into a saved adapter's config. They say nothing about a new adapter.
_BOOKKEEPING_KEYS = ("peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode")
# These methods load further models, which their configs name.
_METHODS_THAT_LOAD_MODELS = ("XLORA", "SHADOW")
# Values of init_lora_weights.
_STARTS_THAT_READ_DATA = ("eva", "corda", "astra", "lora_ga")
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "loftq")
_PASS_THE_MODEL = "apply it with peft's get_peft_model, and pass the result to hf_clm.train as model"


def from_setting(value: dict | str) -> "PeftConfig":
    """`value` is the option peft_config: a mapping, or the file that holds one."""
    mapping = files.mapping_of({"peft_config": value}, "peft_config")
    kept = {key: item for key, item in mapping.items() if key not in _BOOKKEEPING_KEYS}
    config = _from_mapping(kept, "peft_config")
    start = getattr(config, "init_lora_weights", None)
    if start in _STARTS_THAT_READ_DATA:
        raise UserError(
            f"peft_config: init_lora_weights {start} needs a pass over data, which a run does not make. "
            f"Choose another, or {_PASS_THE_MODEL}."
        )
    return config


def from_saved(mapping: Mapping[str, Json], label: str) -> "PeftConfig":
    """Another version of peft may have written keys that this one lacks. Those that ask for nothing do no harm."""
    known_keys = _keys_of(_class_of(mapping.get("peft_type"), label))
    kept = {key: value for key, value in mapping.items() if key in known_keys or value}
    return _from_mapping(kept, label)


def _keys_of(config_class: "type[PeftConfig]") -> list[str]:
    return [field.name for field in dataclasses.fields(config_class) if field.init]


def _from_mapping(mapping: Mapping[str, Json], label: str) -> "PeftConfig":
    """The config of adapters that are to be trained. Errors start with `label`."""
    config_class = _class_of(mapping.get("peft_type"), label)
    known_keys = _keys_of(config_class)
    for key in mapping:
        if key not in known_keys:
            hint = suggestion(str(key), known_keys) or " Remove it, or upgrade peft."
            raise UserError(f"{label}: {config_class.__name__} has no key {key!r}.{hint}")
    refuse_imports(mapping, label)
    task = str(mapping.get("task_type") or TASK)
    if task.upper() != TASK:
        raise UserError(f"{label}: task_type is {task}, and this run trains a causal language model. Use {TASK}.")

    values: JsonObject = {key: value for key, value in mapping.items() if key != "peft_type"}
    values.update(task_type=TASK, inference_mode=False)
    try:
        config = config_class(**values)
    except Exception as error:  # a config does arithmetic on whatever it is given
        raise UserError(f"{label}: {first_line(error)}. Correct that.") from error
    _require_a_merge(config, label)
    start = str(getattr(config, "init_lora_weights", ""))
    if start.startswith("pissa_niter"):
        raise UserError(
            f"{label}: init_lora_weights {start} changes the base model at random, so a saved adapter does not give "
            "the trained model again. Use pissa."
        )
    return config


def refuse_imports(mapping: Mapping[str, Json], label: str) -> None:
    """Refuse what would make peft import a module or load a model that the config names."""
    if mapping.get("megatron_config"):
        raise UserError(f"{label}: megatron_config makes peft import a module that the config names. Remove it.")
    method = str(mapping.get("peft_type")).upper()
    if method in _METHODS_THAT_LOAD_MODELS:
        raise _cannot_merge(method, label)


def _class_of(method: object, label: str) -> "type[PeftConfig]":
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    classes = {peft_type.value: config_class for peft_type, config_class in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    if method is None:
        raise UserError(f"{label} has no peft_type. Name the method, as in peft_type: LORA.")
    name = str(method).upper()
    if name not in classes:
        hint = suggestion(name, classes) or f" It has {', '.join(sorted(classes))}."
        raise UserError(f"{label}: peft has no peft_type {method!r}.{hint}")
    return classes[name]


def _require_a_merge(config: "PeftConfig", label: str) -> None:
    """Some of these methods would load a tokenizer or a file as soon as they are applied."""
    from peft import PEFT_TYPE_TO_TUNER_MAPPING, PeftType

    method = PeftType(config.peft_type)
    if not hasattr(PEFT_TYPE_TO_TUNER_MAPPING[method], "merge_and_unload"):
        raise _cannot_merge(method.value, label)


def _cannot_merge(method: str, label: str) -> UserError:
    return UserError(
        f"{label}: the adapters cannot be merged: peft cannot merge {method} into weights, so the run would have no "
        "final model. Use another method, such as LoRA."
    )


def changes_the_base(config: "PeftConfig") -> bool:
    """Whether the adapters start with a part of each weight, which peft takes out of the base model."""
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(_STARTS_THAT_CHANGE_THE_BASE)


def to_mapping(config: "PeftConfig") -> JsonObject:
    """Only what differs from the defaults, so that a key which a later peft adds changes no run's identity."""
    from peft import PeftType

    mapping: JsonObject = {"peft_type": PeftType(config.peft_type).value}
    for field in dataclasses.fields(config):
        if not field.init or field.name in ("peft_type", *_BOOKKEEPING_KEYS):
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        value = getattr(config, field.name)
        if value != default:
            mapping[field.name] = _as_json(value)
    return mapping


def _as_json(value: object) -> Json:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return getattr(value, "value", value)  # an enum's text


def as_setting(value: object) -> object:
    """A PeftConfig from Python as a mapping, which args.json can hold. Any other value stays as it is."""
    if not dataclasses.is_dataclass(value) or not hasattr(value, "peft_type"):
        return value
    from peft import PeftConfig

    assert isinstance(value, PeftConfig)
    mapping = to_mapping(value)
    with warnings.catch_warnings(action="ignore"):  # the user has seen them already
        rebuilt = from_setting(mapping)
    if _holds_more(value, rebuilt):
        raise UserError(
            f"peft_config: this {type(value).__name__} holds classes or functions of your own, which a run cannot "
            f"record. Instead, {_PASS_THE_MODEL}."
        )
    return mapping


def _holds_more(config: "PeftConfig", rebuilt: "PeftConfig") -> bool:
    if type(config) is not type(rebuilt):
        return True
    field_names = {field.name for field in dataclasses.fields(config)}
    for name, value in vars(config).items():
        may_be_code = name not in field_names and (callable(value) or isinstance(value, dict))
        if may_be_code and value != getattr(rebuilt, name, None):
            return True
    return False
