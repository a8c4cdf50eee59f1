"""Which of a row's tokens are trained on."""

from collections.abc import Set
from dataclasses import dataclass

from hf_clm.config.arguments import DataArguments
from hf_clm.config.settings import Settings
from hf_clm.data.reading.rows import CHAT_KINDS, INSTRUCTION, MESSAGES, PROMPT
from hf_clm.errors import UserError
from hf_clm.system import console


@dataclass(frozen=True)
class TargetSettings:
    assistant_only: bool | None = None  # None where the user has not said.
    completion_only: bool | None = None
    like_trl: bool = False
    template_name: str | None = None  # The option chat_template, for messages.

    @classmethod
    def of(cls, settings: Settings) -> "TargetSettings":
        return cls(
            assistant_only=settings.given.get("assistant_only_loss"),
            completion_only=settings.given.get("completion_only_loss"),
            like_trl=settings.get("recipe") == "trl",
            template_name=settings.get("chat_template"),
        )

    @classmethod
    def of_options(cls, options: DataArguments) -> "TargetSettings":
        return cls(assistant_only=options.assistant_only_loss or None, completion_only=options.completion_only_loss)

    def answers_only(self, kind: str | None) -> bool:
        if kind == INSTRUCTION and not self.assistant_only:  # Either key can turn it off.
            return self.assistant_only is None if self.completion_only is None else self.completion_only
        return kind in CHAT_KINDS and bool(self.assistant_only)

    def completions_only(self, kind: str | None) -> bool:
        return kind == PROMPT and self.completion_only is not False

    def check(self, kinds: Set[str | None]) -> None:
        """`kinds` are those of the run's sources."""
        if self.assistant_only and kinds.isdisjoint(CHAT_KINDS):
            raise UserError("assistant_only_loss needs rows with messages, and the data has none. Remove it.")
        if self.completion_only and kinds.isdisjoint((PROMPT, INSTRUCTION)):
            advice = " For chats, set assistant_only_loss." if MESSAGES in kinds and not self.assistant_only else ""
            console.note(f"completion_only_loss has no effect: no row has a prompt and a completion.{advice}")

    def describe(self, kind: str | None) -> str | None:
        """For the plan. None where every token is a target."""
        if self.completions_only(kind):
            return "the completions"
        return "the answers" if self.answers_only(kind) else None
