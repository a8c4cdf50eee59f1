"""The model of `hf-clm chat`: finding it in a run folder, loading it, and choosing the format to talk to it in."""

import argparse
import dataclasses
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from transformers import GenerationConfig, PreTrainedTokenizerBase, TrainingArguments
from transformers.utils import GENERATION_CONFIG_NAME

from hf_clm.backends import backend_for
from hf_clm.commands.stored_run import StoredRun, models_in
from hf_clm.config.arguments import ModelArguments
from hf_clm.errors import UserError, first_line, missing_package, raise_all
from hf_clm.job.blueprint import Blueprint
from hf_clm.model import downloads, loading, lora, quantization
from hf_clm.model.anatomy import language_model
from hf_clm.model.chat_format import PLAIN_TEXT, ChatFormat, stop_ids_in
from hf_clm.model.chat_template import stop_token_ids
from hf_clm.model.saved_adapter import SavedAdapter
from hf_clm.model.tokenizer import load_tokenizer, set_chat_template
from hf_clm.system import console
from hf_clm.system.device import device_at


@dataclass(frozen=True)
class ChatModel:
    name: str
    model: nn.Module
    tokenizer: PreTrainedTokenizerBase
    format: ChatFormat
    stop_ids: list[int]


def load(flags: argparse.Namespace) -> ChatModel:
    name = _newest_model_in(flags.model)
    args = TrainingArguments(use_cpu=flags.use_cpu)  # they find the device as a run's would
    options = ModelArguments(
        model_name_or_path=name,
        dtype=flags.dtype or ("float32" if device_at(args.device).is_cpu else "auto"),
        trust_remote_code=flags.trust_remote_code,
    )
    blueprint = _blueprint(name, options)
    tokenizer = blueprint.tokenizer
    assert tokenizer is not None
    if flags.chat_template:
        set_chat_template(tokenizer, flags.chat_template)

    model = blueprint.load(backend_for(args), seed=0).model.to(args.device).eval()
    base = language_model(model)
    if blueprint.continued and (blueprint.continued.folder / GENERATION_CONFIG_NAME).is_file():
        base.generation_config = _generation_config_in(blueprint.continued.folder)

    chat_format = _format(ChatFormat.of(model), tokenizer, flags)
    stop_ids = stop_ids_in(base.generation_config)
    if tokenizer.eos_token_id is not None:
        stop_ids.append(tokenizer.eos_token_id)
    if chat_format.has_turns:  # a model that we did not export may lack these
        stop_ids += stop_token_ids(tokenizer)
    return ChatModel(name, model=model, tokenizer=tokenizer, format=chat_format, stop_ids=stop_ids)


def _newest_model_in(name: str) -> str:
    """Anything but a run folder is a model's name already."""
    folder = Path(name).expanduser()
    models = models_in(folder) if folder.is_dir() else {}
    if not models:
        return name
    label, path = list(models.items())[-1]
    if label != "final":
        console.note(f"the run in {folder} is not finished, so this is its {label}.")
    return str(path)


def _blueprint(name: str, options: ModelArguments) -> Blueprint:
    """An adapter stays unmerged on its base. In a run folder, that is built as the run built it."""
    adapter = None
    if base_options := lora.base_model_options(name):
        folder = Path(name).expanduser()
        adapter = SavedAdapter(name, folder)
        run = StoredRun.around(folder)
        changes = run.base_settings_for(folder) if run else {}
        changes.update(base_options, adapter_name_or_path=name, tokenizer_name=name if adapter.has_tokenizer else None)
        options = dataclasses.replace(options, **changes)
    with downloads.naming_cache_errors(options.cache_dir):
        config = loading.load_config(options)
    if quantization.bits_of(options, config):
        raise_all(missing_package("bitsandbytes", f"{name}, which runs on quantized weights,"))
    try:
        tokenizer = load_tokenizer(options, needed=True)
    except UserError as error:  # its advice names options that this command lacks, and its cause does not
        raise UserError(f"{name} cannot be talked to: {error.__context__ or error}.") from error
    return Blueprint(options, commits={}, config=config, tokenizer=tokenizer, fitted_to=tokenizer, continued=adapter)


def _generation_config_in(folder: Path) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(folder)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {folder / GENERATION_CONFIG_NAME}: {first_line(error)}. Remove it.") from error


def _format(trained: ChatFormat | None, tokenizer: PreTrainedTokenizerBase, flags: argparse.Namespace) -> ChatFormat:
    chat_format = trained or ChatFormat()
    if flags.chat_template and not chat_format.has_turns:
        chat_format = ChatFormat()
    if chat_format.has_turns and not tokenizer.chat_template:
        chat_format = PLAIN_TEXT
        console.note("the model has no chat template, so it continues each line as a text. See --chat_template.")
    elif not chat_format.has_turns:
        console.note("the model was trained on single prompts, so it sees each message alone.")

    if flags.system and not chat_format.takes_system_prompt:
        raise UserError("the model's format has no place for a system prompt. Remove --system.")
    if flags.chat_template_kwargs and not chat_format.has_turns:
        raise UserError("the model is talked to without a chat template. Remove --chat_template_kwargs.")
    variables = chat_format.chat_template_kwargs | (flags.chat_template_kwargs or {})
    return dataclasses.replace(chat_format, chat_template_kwargs=variables)
