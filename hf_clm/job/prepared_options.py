"""The options that made a prepared corpus's tokens. A run may repeat them or leave them out, but not change them."""

from transformers import PreTrainedTokenizerBase

from hf_clm.config.row_shapes import INSTRUCTION, PROMPT
from hf_clm.config.settings import Settings
from hf_clm.data.preparation.targets import TargetSettings
from hf_clm.data.reading.rows import CHAT_KINDS, TEXT
from hf_clm.data.reading.sources import Source
from hf_clm.system import disk
from hf_clm.system.types import JsonObject

# These say where in the files the rows are. They may be meant for a run's other sources.
_READING_KEYS = (
    "text_column",
    "text_split",
    "columns",
    "dataset_train_split",
    "dataset_test_split",
    "validation_split",
)
_RECORDED_KEYS = (*_READING_KEYS, "prompt_format", "train_tokenizer_vocab_size", "add_tokens")


def given_in(settings: Settings) -> JsonObject:
    return {key: settings.in_effect[key] for key in _RECORDED_KEYS if key in settings.in_effect}


def applied_to(
    source: Source, settings: Settings, tokenizer: PreTrainedTokenizerBase | None, *, holds_chats: bool
) -> JsonObject:
    """Only the options that can change the tokens of this kind of row."""
    reading = source.reading
    targets = TargetSettings.of(settings)
    options: JsonObject = {"text_column": reading.text_column or reading.kind, "columns": dict(reading.columns)}
    if reading.kind == TEXT and any(item.names.is_plain_text for item in source.inputs):
        options["text_split"] = reading.text_split
    if reading.kind in (PROMPT, INSTRUCTION):
        options["prompt_format"] = reading.prompt_format
    if reading.kind in CHAT_KINDS:
        options["assistant_only_loss"] = targets.answers_only(reading.kind)
        options["completion_only_loss"] = targets.completions_only(reading.kind)
        options["recipe"] = "trl" if targets.like_trl else None
    if holds_chats:
        assert tokenizer is not None
        options["chat_template"] = disk.digest_of(tokenizer.chat_template)
        options["chat_template_kwargs"] = settings.get("chat_template_kwargs") or {}
    return options
