"""How a trained model is talked to, and where its turn ends. Its generation config holds both."""

import re
from dataclasses import asdict, dataclass, field

from torch import nn
from transformers import GenerationConfig

from hf_clm.errors import UserError
from hf_clm.model.anatomy import language_model
from hf_clm.system import internals
from hf_clm.system.types import JsonObject

_KEY = "hf_clm_chat_format"  # in generation_config.json, where transformers keeps any key and acts on none of ours


@dataclass(frozen=True)
class ChatFormat:
    """Its fields are a stored format."""

    # In place of the tokenizer's chat template. Its fields are {message}, and perhaps {system}.
    prompt_format: str | None = None
    chat_template_kwargs: JsonObject = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module) -> "ChatFormat | None":
        """None unless a run has trained the model on chats or prompts."""
        return cls.stored_in(getattr(language_model(model), "generation_config", None))

    @classmethod
    def stored_in(cls, config: GenerationConfig | None) -> "ChatFormat | None":
        stored = getattr(config, _KEY, None)
        if stored is None:
            return None
        match stored:
            case {"prompt_format": str() | None as prompt_format, "chat_template_kwargs": dict() as variables}:
                return cls(prompt_format=prompt_format, chat_template_kwargs=variables)
        raise UserError(f"{_KEY} in the model's generation_config.json is damaged. Remove it.")

    def store_in(self, config: GenerationConfig) -> None:
        setattr(config, _KEY, asdict(self))
        internals.keep_custom_entries(config)

    def prompt_for(self, message: str, system: str | None = None) -> str:
        """For a format with a `prompt_format`. This does not use str.format, which would also read attributes."""
        assert self.prompt_format is not None
        values = {"{message}": message, "{system}": system or "", "{{": "{", "}}": "}"}
        return re.sub(r"\{\{|\}\}|\{message\}|\{system\}", lambda match: values[match.group()], self.prompt_format)


def stop_ids_in(config: GenerationConfig) -> list[int]:
    ids = config.eos_token_id
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)


def add_stop_ids(config: GenerationConfig, ids: list[int]) -> None:
    had = stop_ids_in(config)
    if new := [token for token in dict.fromkeys(ids) if token not in had]:
        config.eos_token_id = [*had, *new]
