"""Taking over another model's chat template, with the tokens that it needs."""

import dataclasses
from typing import TypeVar

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_clm.config.arguments import ModelArguments
from hf_clm.errors import UserError, first_line
from hf_clm.model.hub_options import expand_home, hub_options

Options = TypeVar("Options", bound=ModelArguments)


def take_over(tokenizer: PreTrainedTokenizerBase, options: Options) -> Options:
    """Give `tokenizer` the template of chat_template_path. Returns options that also ask for that model's tokens."""
    name = options.chat_template_path
    if not name:
        return options
    try:
        # trust_remote_code is given for the model, and does not extend to this repository.
        source = AutoTokenizer.from_pretrained(expand_home(name), trust_remote_code=False, **hub_options(options, name))
    except Exception as error:  # the hub's client and each tokenizer library raise errors of their own classes
        raise UserError(
            f"chat_template_path: no tokenizer loads from {name!r} ({first_line(error)}). "
            "Name a model, or a file that ends in .jinja or .j2."
        ) from error
    if not source.chat_template:
        raise UserError(f"chat_template_path: {name} has no chat template. Name a chat model, or a .jinja file.")

    tokenizer.chat_template = source.get_chat_template()
    known = tokenizer.get_vocab()
    missing = [token.content for token in source.added_tokens_decoder.values() if token.content not in known]
    return dataclasses.replace(
        options,
        add_tokens=list(dict.fromkeys([*missing, *(options.add_tokens or [])])) or None,
        eos_token=options.eos_token or source.eos_token,
    )
