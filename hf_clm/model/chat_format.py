"""How a trained model is talked to, and where its turn ends. Its generation config holds both."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from torch import nn
from transformers import GenerationConfig, PreTrainedTokenizerBase

from hf_clm.config.prompt_format import PromptFormat
from hf_clm.config.row_shapes import SYSTEM
from hf_clm.errors import UserError
from hf_clm.model.anatomy import language_model
from hf_clm.model.chat_template import template_of
from hf_clm.model.chat_template.rendering import Chat, check_variables
from hf_clm.system import internals
from hf_clm.system.types import JsonObject

_KEY = "hf_clm_chat_format"  # in generation_config.json, where transformers keeps any key and acts on none of ours
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class ChatFormat:
    """The tokenizer's chat template, or a `prompt_format` in its place. The fields are a stored format."""

    chat_template_kwargs: JsonObject = field(default_factory=dict)
    prompt_format: str | None = None
    message_field: str | None = None  # the field of prompt_format that takes the user's message

    @classmethod
    def of(cls, model: nn.Module) -> "ChatFormat | None":
        """None unless a run has trained the model on chats or prompts."""
        return cls.stored_in(getattr(language_model(model), "generation_config", None))

    @classmethod
    def stored_in(cls, config: GenerationConfig | None) -> "ChatFormat | None":
        match getattr(config, _KEY, None):
            case None:
                return None
            case {"format_version": int(version)} if version > _FORMAT_VERSION:
                raise UserError(f"{_KEY} in the model's generation_config.json is from a later hf-clm. Upgrade it.")
            case {"chat_template_kwargs": dict(variables), "prompt_format": None}:
                return cls(chat_template_kwargs=variables)
            case {"prompt_format": str(prompt_format), "message_field": str(message_field)}:
                return cls(prompt_format=prompt_format, message_field=message_field)
        raise UserError(f"{_KEY} in the model's generation_config.json is damaged. Remove it.")

    def store_in(self, config: GenerationConfig) -> None:
        setattr(config, _KEY, {"format_version": _FORMAT_VERSION, **asdict(self)})
        internals.keep_custom_entries(config)

    @property
    def has_turns(self) -> bool:
        """A prompt_format has room for one message, and for no earlier ones."""
        return self.prompt_format is None

    @property
    def takes_system_prompt(self) -> bool:
        return self.prompt_format is None or SYSTEM in PromptFormat.parse(self.prompt_format).fields

    def prompt_text(self, message: str, system: str = "") -> str:
        """For a format without turns. Its other fields stay empty."""
        assert self.prompt_format is not None and self.message_field is not None
        parsed = PromptFormat.parse(self.prompt_format)
        text = parsed.filled(dict.fromkeys(parsed.fields, "") | {SYSTEM: system, self.message_field: message})
        return text.rstrip(" ")  # in training, a last space was part of the answer's first token

    def prompt_ids(self, turns: Sequence[JsonObject], tokenizer: PreTrainedTokenizerBase) -> list[int]:
        """What the model reads before it answers the last of `turns`."""
        if not self.has_turns:
            system = turns[0]["content"] if turns[0]["role"] == "system" else ""
            ids = tokenizer.encode(self.prompt_text(turns[-1]["content"], system))
            # Some tokenizers end every text, and the model would then begin another.
            return ids[:-1] if len(ids) > 1 and ids[-1] == tokenizer.eos_token_id else ids
        variables = self.chat_template_kwargs
        try:
            check_variables(variables)
            text = template_of(tokenizer, variables).prompt(Chat(list(turns), tools=None, variables=variables))
        except ValueError as error:
            raise UserError(str(error)) from error
        return tokenizer.encode(text, add_special_tokens=False)


PLAIN_TEXT = ChatFormat(prompt_format="{prompt}", message_field="prompt")  # the model continues the message itself


def stop_ids_in(config: GenerationConfig) -> list[int]:
    ids = config.eos_token_id
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)


def add_stop_ids(config: GenerationConfig, ids: Sequence[int]) -> None:
    had = stop_ids_in(config)
    if new := [token for token in dict.fromkeys(ids) if token not in had]:
        config.eos_token_id = [*had, *new]
