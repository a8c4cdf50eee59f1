"""Loading a tokenizer, or training one."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hf_clm.config.arguments import ModelArguments
from hf_clm.errors import UserError, first_line
from hf_clm.model.loading import expanded, hub_options

END_OF_TEXT = "<|endoftext|>"
# Marks the assistant's turns, and ends each with the tokenizer's own end-of-text token, so any tokenizer can use it.
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ message.content + eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def load_tokenizer(options: ModelArguments, needed: bool) -> Any:
    """Where it is not `needed`, a model without one gives None."""
    name = options.tokenizer_name or options.model_name_or_path or options.config_name
    reason = "none is named"
    if name and not (os.path.isfile(expanded(name)) and not options.tokenizer_name):
        try:
            if os.path.isfile(expanded(name)):
                return PreTrainedTokenizerFast(tokenizer_file=expanded(name))
            tokenizer = AutoTokenizer.from_pretrained(
                expanded(name),
                use_fast=options.use_fast_tokenizer,
                trust_remote_code=options.trust_remote_code,
                **hub_options(options, name),
            )
            # Without its files, transformers builds a tokenizer that knows only the special tokens.
            if len(tokenizer) > len(tokenizer.get_added_vocab()) + 2 or set(tokenizer.get_vocab()) - {
                "▁",
                *tokenizer.get_added_vocab(),
            }:
                return tokenizer
            reason = f"{name} has no tokenizer files"
        except Exception as error:  # each backend has its own
            bare = os.path.isdir(expanded(name)) and not any(Path(expanded(name)).glob("*token*"))
            reason = f"{name} has no tokenizer files" if bare else f"none loads from {name} ({first_line(error)[:160]})"
    if needed or options.tokenizer_name:
        other = "" if options.model_name_or_path else ", or train_tokenizer_vocab_size to train one"
        raise UserError(f"this run needs a tokenizer, and {reason}. Set tokenizer_name{other}.")
    return None


def set_chat_template(tokenizer: Any, source: str) -> None:
    try:
        tokenizer.chat_template = CHATML if source == "chatml" else Path(source).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"chat_template: cannot read {source[:80]!r}. Give a Jinja file, or chatml.") from error


def end_of_text(tokenizer: Any, config: Any) -> int:
    token = getattr(tokenizer, "eos_token_id", None)
    if token is None:
        token = getattr(config.get_text_config(), "eos_token_id", None)
        token = token[0] if isinstance(token, list) and token else token
        if not isinstance(token, int) or token >= config.get_text_config().vocab_size:
            raise UserError(
                "documents end with an end-of-text token, and neither the tokenizer nor the model's config has one "
                "within the vocabulary. Set config_overrides: {eos_token_id: N}."
            )
    return token


def train_bpe(texts: Iterable[str], vocab_size: int) -> str:
    """A byte-level BPE, as the JSON of the tokenizers library."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def from_bpe(rules: str) -> Any:
    from tokenizers import Tokenizer

    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(rules), bos_token=END_OF_TEXT, eos_token=END_OF_TEXT
    )
