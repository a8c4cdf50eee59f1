"""A model's config and weights: from the hub, from a folder, or from scratch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    set_seed,
)

from hf_clm.config.arguments import ModelArguments
from hf_clm.config.overrides import parse as parse_overrides
from hf_clm.errors import UserError, first_line, suggestion
from hf_clm.model import flax, overrides
from hf_clm.system import console


def hub_options(options: ModelArguments, name: str | None) -> dict[str, Any]:
    revision = options.revision_of(name)
    return {"cache_dir": options.cache_dir, "token": options.token, **({"revision": revision} if revision else {})}


def expanded(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def load_config(options: ModelArguments, as_first_released: bool = False) -> Any:
    key, name = (
        ("config_name", options.config_name)
        if options.config_name
        else ("model_name_or_path", options.model_name_or_path)
    )
    if name:
        try:
            config = AutoConfig.from_pretrained(
                expanded(name), trust_remote_code=options.trust_remote_code, **hub_options(options, name)
            )
        except Exception as error:  # the hub's client has many kinds
            raise UserError(_not_found(key, name, error)) from error
    elif options.model_type in CONFIG_MAPPING:
        config = CONFIG_MAPPING[options.model_type]()
    else:
        hint = suggestion(str(options.model_type), CONFIG_MAPPING.keys()) or " Try llama or gpt2."
        raise UserError(f"model_type {options.model_type!r} is not known to transformers.{hint}")
    if options.model_type not in (None, config.model_type):
        console.note(f"model_type {options.model_type} has no effect: {name} is a {config.model_type} model.")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and "AutoModelForCausalLM" not in getattr(
        config, "auto_map", {}
    ):
        raise UserError(
            f"{name or options.model_type} is a {config.model_type} model, not a causal language model. Choose another."
        )
    if options.from_flax:
        flax.check_architecture(config)
    check_weights_exist(options)
    apply = overrides.as_first_released if as_first_released else overrides.applied
    return apply(config, parse_overrides(options.config_overrides), from_defaults=not name)


def _not_found(key: str, name: str, error: Exception) -> str:
    path = Path(name).expanduser()
    if "trust_remote_code" in str(error):
        return f"{key}: {name} ships its own code. Read it, and then set trust_remote_code: true."
    if path.is_dir() and not (path / "config.json").exists():
        return f"{key}: {name} has no config.json. Give a folder that save_pretrained wrote."
    if path.exists():
        return f"{key}: cannot read {name}: {first_line(error)}."
    return (
        f"{key}: cannot find {name!r}. It is not a folder here, and the hub gave no such model "
        f"({first_line(error)[:120]}). "
        "Check the name, the revision and the connection; a private model needs `hf auth login`."
    )


def fit_to_tokenizer(config: Any, tokenizer: Any, options: ModelArguments) -> None:
    """A model from scratch takes the tokenizer's special tokens and, unless a config states one, its size."""
    if options.model_name_or_path or tokenizer is None:
        return
    text, stated = config.get_text_config(), parse_overrides(options.config_overrides)
    own_size = "vocab_size" in stated or (options.config_name and not options.train_tokenizer_vocab_size)
    if own_size and text.vocab_size < len(tokenizer):
        console.note(f"the vocabulary grows from {text.vocab_size:,} to the tokenizer's {len(tokenizer):,}.")
    text.vocab_size = (
        max(text.vocab_size, len(tokenizer)) if own_size else options.train_tokenizer_vocab_size or len(tokenizer)
    )
    for key in overrides.TOKEN_KEYS:
        if key not in stated:
            value = getattr(tokenizer, key)
            # A padding row of the embeddings is never trained, which must not befall the end-of-text token.
            setattr(text, key, None if key == "pad_token_id" and value == tokenizer.eos_token_id else value)


def weight_type(options: ModelArguments, config: Any) -> torch.dtype:
    if options.dtype == "auto":
        return config.dtype or torch.float32
    return getattr(torch, options.dtype or "float32")


def check_weights_exist(options: ModelArguments) -> None:
    """For a folder. A hub model's weights are not fetched just to see that they are there."""
    folder = Path(options.model_name_or_path or "").expanduser()
    if not options.model_name_or_path or not folder.is_dir():
        return
    if options.from_flax:
        flax.weight_files(str(folder), {})
    elif not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        flax_only = any(folder.glob("flax_model*"))
        fix = (
            "It has Flax weights: set from_flax: true."
            if flax_only
            else "To start from scratch, give it as config_name."
        )
        raise UserError(f"model_name_or_path: {folder} has no PyTorch weights. {fix}")


def check_supports(model: nn.Module, *, activation_checkpointing: bool, fsdp_layer_classes: Iterable[str]) -> None:
    """The settings that name a model's layers or need its cooperation. It need not have weights."""
    if activation_checkpointing and not getattr(model, "supports_gradient_checkpointing", True):
        raise UserError(f"activation_checkpointing is not supported by {type(model).__name__}. Remove it.")
    classes = {type(layer).__name__ for layer in model.modules()}
    for name in fsdp_layer_classes:
        for missing in set(name.split(",")) - classes:
            hint = suggestion(missing, classes) or " Remove the key, and its blocks are found."
            raise UserError(f"fsdp_config: transformer_layer_cls_to_wrap: the model has no {missing!r}.{hint}")


def load_model(options: ModelArguments, config: Any, seed: int) -> Any:
    set_seed(seed)
    name, dtype = options.model_name_or_path, weight_type(options, config)
    build: dict[str, Any] = {"dtype": dtype, "trust_remote_code": options.trust_remote_code}
    if options.attn_implementation:
        build["attn_implementation"] = options.attn_implementation
    try:
        if name is None or options.from_flax:
            model = AutoModelForCausalLM.from_config(config, **build)
            if name is not None:
                flax.load_into(model, expanded(name), hub_options(options, name))
            return model
        model, found = AutoModelForCausalLM.from_pretrained(
            expanded(name), config=config, output_loading_info=True, **build, **hub_options(options, name)
        )
    except UserError:
        raise
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # safetensors, pickle and the hub each have their own
        if "ignore_mismatched_sizes" in str(error):
            raise UserError(
                f"the weights of {name} do not fit the config. Remove config_overrides or config_name."
            ) from error
        raise UserError(
            f"cannot load {name or config.model_type}: {first_line(error)}. Check its files and the model options."
        ) from error
    for key, meaning in (("missing_keys", "start at random"), ("unexpected_keys", "are not used")):
        if names := sorted(n for n in found[key] if not n.endswith((".attn.bias", ".masked_bias"))):
            console.warn(f"{console.plural(len(names), 'weight')} of {name} {meaning}, such as {names[0]}.")
    return model


def grow_embeddings(model: Any, tokenizer: Any, seed: int) -> bool:
    """Give the model a row for each of the tokenizer's tokens. Returns whether it had to grow."""
    size = model.config.get_text_config().vocab_size
    if tokenizer is not None and len(tokenizer) > size:
        set_seed(seed)
        model.resize_token_embeddings(len(tokenizer))
        console.note(f"the embeddings grow from {size:,} to {len(tokenizer):,} rows, to fit the tokenizer.")
        return True
    return False
