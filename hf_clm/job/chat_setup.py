"""Making a run's model one that can be talked to: in the format of its training, and up to the end of its turn."""

import dataclasses

from torch import nn

from hf_clm.config.arguments import DataArguments
from hf_clm.config.prompt_format import PromptFormat
from hf_clm.config.row_shapes import INSTRUCTION, PROMPT, SYSTEM
from hf_clm.job.job import Job
from hf_clm.model.anatomy import language_model
from hf_clm.model.chat_format import PLAIN_TEXT, ChatFormat, add_stop_ids
from hf_clm.model.chat_template import stop_token_ids


def prepare(job: Job, model: nn.Module) -> None:
    """It changes the model's generation config, which every sample, checkpoint and export then has."""
    base, tokenizer = language_model(model), job.model.tokenizer
    chat_format = _format_of(job)
    if chat_format is None or tokenizer is None or not base.can_generate():
        return
    chat_format.store_in(base.generation_config)
    if chat_format.has_turns:
        add_stop_ids(base.generation_config, stop_token_ids(tokenizer))


def _format_of(job: Job) -> ChatFormat | None:
    """None for a run on plain text, which leaves the model's as it is."""
    not_given = {key: value for key, value in job.prepared_format.items() if not job.settings.get(key)}
    options = dataclasses.replace(job.settings.data, **not_given)
    if options.prompt_format and not job.data.trains_on_chats:
        return ChatFormat(prompt_format=options.prompt_format, message_field=_message_field(options))
    if job.data.trains_on_chats or job.model.options.chat_template:
        return ChatFormat(chat_template_kwargs=options.chat_template_kwargs or {})
    has_prompts = any(source["column"] == PROMPT for source in job.data.ledger["train"]["sources"])
    return PLAIN_TEXT if has_prompts else None


def _message_field(options: DataArguments) -> str:
    """The field of the instruction or the prompt, under our name or the rows' own. Failing that, the first."""
    fields = PromptFormat.parse(options.prompt_format or "").fields
    renamed = options.columns or {}
    candidates = [INSTRUCTION, PROMPT, renamed.get(INSTRUCTION), renamed.get(PROMPT)]
    candidates += [field for field in fields if field != SYSTEM]
    return next((field for field in candidates if field and field in fields), PROMPT)
