"""The model of `hf-clm chat`: finding it in a run folder, loading it, and choosing the format to talk to it in."""

import argparse
import copy
import dataclasses
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments
from transformers.utils import GENERATION_CONFIG_NAME

from hf_clm.commands.stored_run import StoredRun, models_in
from hf_clm.config.arguments import ModelArguments
from hf_clm.errors import UserError, first_line, missing_package, raise_all
from hf_clm.model import downloads, loading, lora, quantization
from hf_clm.model.anatomy import language_model, vocabulary_size
from hf_clm.model.chat_format import PLAIN_TEXT, ChatFormat, stop_ids_in
from hf_clm.model.chat_template import stop_token_ids
from hf_clm.model.hub_options import expand_home
from hf_clm.model.skeleton import empty_model
from hf_clm.model.tokenizer import load_tokenizer, set_chat_template
from hf_clm.system import console
from hf_clm.system.device import device_at, is_out_of_memory


@dataclass(frozen=True)
class ChatModel:
    name: str
    model: nn.Module
    tokenizer: PreTrainedTokenizerBase
    format: ChatFormat
    stop_ids: list[int]


def load(flags: argparse.Namespace) -> ChatModel:
    name = _newest_model_in(flags.model)
    args = TrainingArguments(use_cpu=flags.use_cpu)  # it finds the device as a run would
    options = ModelArguments(
        model_name_or_path=name,
        dtype=flags.dtype or ("float32" if device_at(args.device).is_cpu else "auto"),
        trust_remote_code=flags.trust_remote_code,
    )
    base_options = _options_of_base(options)
    with downloads.naming_cache_errors(None):
        config = loading.load_config(base_options or options)
        tokenizer = _tokenizer(options, base_options)
        if flags.chat_template:
            set_chat_template(tokenizer, flags.chat_template)
        skeleton = None
        if quantization.bits_of(base_options or options, config):
            raise_all(missing_package("bitsandbytes", f"{name}, whose base is quantized,"))
            skeleton = _skeleton(config, options, adapter=name if base_options else None)
        base = loading.load_model(base_options or options, config, seed=0, skeleton=skeleton, args=args)
    model = _with_adapter(base, name, tokenizer) if base_options else base
    model.to(args.device).eval()

    chat_format = _format(ChatFormat.of(model), tokenizer, flags)
    stop_ids = stop_ids_in(language_model(model).generation_config)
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


def _options_of_base(options: ModelArguments) -> ModelArguments | None:
    """None unless the options name an adapter. In a run folder, its base is built as the run built it."""
    base = lora.base_model_options(options.model_name_or_path)
    if base is None:
        return None
    folder = Path(str(options.model_name_or_path)).expanduser()
    run = StoredRun.around(folder)
    as_the_run_did = run.base_settings_for(folder) if run else {}
    return dataclasses.replace(options, **base, **as_the_run_did)


def _tokenizer(options: ModelArguments, base_options: ModelArguments | None) -> PreTrainedTokenizerBase:
    """An adapter without a tokenizer has its base's."""
    name = options.model_name_or_path
    try:
        if base_options and not any(Path(str(name)).expanduser().glob("tokenizer*")):
            options = base_options
        tokenizer = load_tokenizer(options, needed=True)
    except UserError as error:
        raise UserError(f"{name} cannot be talked to: {error.__context__ or error}.") from error
    assert tokenizer is not None
    return tokenizer


def _skeleton(config: PreTrainedConfig, options: ModelArguments, adapter: str | None) -> nn.Module:
    """It shows which layers the adapter replaces whole, since those are not quantized."""
    dtype = loading.weight_dtype(options, config)
    skeleton = empty_model(copy.deepcopy(config), dtype, trust_remote_code=options.trust_remote_code)
    if adapter is None:
        return skeleton
    from peft import PeftConfig, PeftModel

    return PeftModel(skeleton, PeftConfig.from_pretrained(expand_home(adapter)), low_cpu_mem_usage=True)


def _with_adapter(base: PreTrainedModel, name: str, tokenizer: PreTrainedTokenizerBase) -> nn.Module:
    from peft import PeftModel

    folder = Path(name).expanduser()
    if len(tokenizer) > vocabulary_size(base):  # the adapter's file has the new rows
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    try:
        if (folder / GENERATION_CONFIG_NAME).is_file():
            base.generation_config = GenerationConfig.from_pretrained(folder)
        return PeftModel.from_pretrained(base, folder)
    except Exception as error:  # peft and safetensors raise errors of many classes
        if is_out_of_memory(error):
            raise
        raise UserError(f"the adapter {name} does not load onto its base: {first_line(error)}.") from error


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
