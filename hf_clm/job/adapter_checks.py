"""Checks of adapters, new tokens and frozen parts that need the model's layers, but not its weights."""

import dataclasses

from hf_clm.config.adapter_rules import LORA_KEYS
from hf_clm.errors import UserError
from hf_clm.job.blueprint import Blueprint, copy_without_weights
from hf_clm.job.request import Request
from hf_clm.model import adapter_config, new_tokens
from hf_clm.model.adapter_facts import adapted_layers
from hf_clm.model.anatomy import has_adapters, vocabulary_layers
from hf_clm.model.origin import ModelOrigin
from hf_clm.model.saved_adapter import SavedAdapter
from hf_clm.system import internals

_START_FROM_IT = "give it as model_name_or_path, which merges it first"


def check(request: Request, model: Blueprint) -> None:
    """A user's model object is not changed before these have passed."""
    if model.given_model is not None:
        _check_given_model(model)
    if not model.options.trains_adapters and not model.options.freeze:
        return
    skeleton = model.skeleton  # Making it tries the adapters and the patterns.
    if model.continued:
        _check_tokenizer_fits(model, model.continued)
        _check_settings_agree(request, model, model.continued)
    if model.new_tokens and request.args.do_train:
        request.backend.prepare_model(copy_without_weights(skeleton))  # It may refuse trainable tokens.


def _check_given_model(model: Blueprint) -> None:
    given = model.given_model
    assert given is not None
    gets_new_rows = bool(new_tokens.not_among(model.new_tokens, ModelOrigin.of(given).added_tokens))
    if gets_new_rows and has_adapters(given):
        raise UserError(
            "add_tokens cannot give rows to a model that has adapters already. "
            "Pass its base as model, and the adapters' config as peft_config."
        )
    if (gets_new_rows or model.continued) and internals.is_partitioned(given):
        key = "add_tokens" if gets_new_rows else "adapter_name_or_path"
        raise UserError(f"{key} needs the model's whole weights, and this object is sharded. Pass its name or folder.")


def _check_tokenizer_fits(model: Blueprint, saved: SavedAdapter) -> None:
    if model.new_tokens:
        texts = new_tokens.listed([token.text for token in model.new_tokens])
        raise UserError(
            f"add_tokens: the adapter {saved.name} has no rows for {texts}. "
            f"Remove add_tokens, or to train new adapters {_START_FROM_IT}."
        )
    rows = saved.rows_of(list(vocabulary_layers(model.skeleton)))
    if rows is not None and rows < model.vocabulary_size:
        raise UserError(
            f"adapter_name_or_path: {saved.name} holds embeddings for {rows:,} tokens, and this run needs "
            f"{model.vocabulary_size:,}. Use the tokenizer and the base model that it was trained with."
        )


def _check_settings_agree(request: Request, model: Blueprint, saved: SavedAdapter) -> None:
    """The settings that made an adapter may stay in the file that continues it."""
    config = saved.config()
    for key, pefts_key in LORA_KEYS.items():
        if key not in request.settings.given:
            continue
        wanted = request.settings.given[key]
        actual = getattr(config, pefts_key, None)
        if config.peft_type != "LORA":
            problem = f"is no LoRA adapter, so it has no {key}"
        elif key in ("lora_target_modules", "lora_target_parameters"):
            problem = "" if _has_same_targets(model) else f"is on other layers than {key} names"
        else:
            if key == "lora_modules_to_save":
                wanted, actual = sorted(adapter_config.names_in(wanted)), sorted(actual or [])
            problem = "" if wanted == actual else f"has {key} {actual}, and not {wanted}"
        if problem:
            raise UserError(
                f"adapter_name_or_path: {saved.name} {problem}. "
                f"Remove {key}, or to train new adapters {_START_FROM_IT}."
            )


def _has_same_targets(model: Blueprint) -> bool:
    """A saved config spells its targets otherwise than the options do, so this compares the layers."""
    options = dataclasses.replace(model.options, adapter_name_or_path=None, lora_r=1)
    with_new_adapters = dataclasses.replace(model, options=options, continued=None)
    return set(adapted_layers(with_new_adapters.skeleton)) == set(adapted_layers(model.skeleton))
