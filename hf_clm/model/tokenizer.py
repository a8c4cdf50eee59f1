"""Loading a tokenizer, or training one."""

import os
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hf_clm.config.arguments import ModelArguments
from hf_clm.errors import UserError, first_line
from hf_clm.model.hub_options import expand_home, hub_options

END_OF_TEXT = "<|endoftext|>"
# Marks the assistant's turns, and ends each with the tokenizer's own end-of-text token, so any tokenizer can use it.
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ message.content + eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_LONGEST_QUOTED_ERROR = 160  # characters
_LONGEST_QUOTED_TEMPLATE = 80


class _NoTokenizer(Exception):
    """Its text says why there is none."""


def load_tokenizer(options: ModelArguments, *, needed: bool) -> PreTrainedTokenizerBase | None:
    """A model without a tokenizer gives None, unless one is `needed` or was named."""
    try:
        return _load(options)
    except _NoTokenizer as reason:
        if not needed and not options.tokenizer_name:
            return None
        fix = "Set tokenizer_name"
        if not options.model_name_or_path:
            fix += ", or train_tokenizer_vocab_size to train one"
        raise UserError(f"this run needs a tokenizer, and {reason}. {fix}.") from None


def _load(options: ModelArguments) -> PreTrainedTokenizerBase:
    name = options.tokenizer_name or options.model_name_or_path or options.config_name
    if not name:
        raise _NoTokenizer("none is named")
    path = expand_home(name)
    if os.path.isfile(path) and not options.tokenizer_name:  # the file is the model's config
        raise _NoTokenizer("none is named")
    try:
        if os.path.isfile(path):
            return PreTrainedTokenizerFast(tokenizer_file=path)
        tokenizer = AutoTokenizer.from_pretrained(
            path,
            use_fast=options.use_fast_tokenizer,
            trust_remote_code=options.trust_remote_code,
            **hub_options(options, name),
        )
        if _has_a_vocabulary(tokenizer):
            return tokenizer
    except Exception as error:  # each tokenizer library raises errors of its own classes
        is_folder_without_tokenizer = os.path.isdir(path) and not any(Path(path).glob("*token*"))
        if not is_folder_without_tokenizer:
            raise _NoTokenizer(f"none loads from {name} ({first_line(error)[:_LONGEST_QUOTED_ERROR]})") from error
    raise _NoTokenizer(f"{name} has no tokenizer files")


def _has_a_vocabulary(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Without its files, transformers builds a tokenizer that knows only the special tokens, and perhaps the space."""
    special_tokens = tokenizer.get_added_vocab()
    if len(tokenizer) > len(special_tokens) + 2:  # which spares us from listing a large vocabulary
        return True
    return any(token != "▁" and token not in special_tokens for token in tokenizer.get_vocab())


def set_chat_template(tokenizer: PreTrainedTokenizerBase, source: str) -> None:
    """`source` is the path of a Jinja file, or "chatml"."""
    if source == "chatml":
        tokenizer.chat_template = "{{ bos_token }}" + CHATML if _adds_a_start_token(tokenizer) else CHATML
        return
    try:
        tokenizer.chat_template = Path(source).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        quoted = source[:_LONGEST_QUOTED_TEMPLATE]  # the user may have given a template's text in place of its path
        raise UserError(f"chat_template: cannot read {quoted!r}. Give a Jinja file, or chatml.") from error


def _adds_a_start_token(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id


def end_of_text(tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig) -> int:
    """The id that ends a document: the tokenizer's, or else the config's."""
    token_id = getattr(tokenizer, "eos_token_id", None)
    if token_id is not None:
        return token_id
    text_config = config.get_text_config()
    token_id = getattr(text_config, "eos_token_id", None)
    if isinstance(token_id, list) and token_id:
        token_id = token_id[0]
    if not isinstance(token_id, int) or token_id >= text_config.vocab_size:
        raise UserError(
            "documents end with an end-of-text token, and neither the tokenizer nor the model's config has one "
            "within the vocabulary. Set config_overrides: {eos_token_id: N}."
        )
    return token_id


def train_bpe(texts: Iterable[str], vocab_size: int) -> str:
    """A byte-level BPE, as the JSON of the tokenizers library."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def from_bpe(bpe_json: str) -> PreTrainedTokenizerFast:
    """The transformers tokenizer for what `train_bpe` returned."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(bpe_json), bos_token=END_OF_TEXT, eos_token=END_OF_TEXT
    )
