"""Which of a row's tokens are trained on."""

from dataclasses import dataclass

from hf_clm.config.arguments import DataArguments
from hf_clm.config.settings import Settings
from hf_clm.data.reading.rows import INSTRUCTION, MESSAGES, PROMPT


@dataclass(frozen=True)
class TargetSettings:
    assistant_only: bool | None = None  # None where the user has not said.
    completion_only: bool | None = None
    like_trl: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "TargetSettings":
        return cls(
            assistant_only=settings.given.get("assistant_only_loss"),
            completion_only=settings.given.get("completion_only_loss"),
            like_trl=settings.get("recipe") == "trl",
        )

    @classmethod
    def of_options(cls, options: DataArguments) -> "TargetSettings":
        return cls(assistant_only=options.assistant_only_loss or None, completion_only=options.completion_only_loss)

    def answers_only(self, kind: str | None) -> bool:
        if kind == INSTRUCTION and self.assistant_only is None:
            return self.completion_only is not False
        return kind in (MESSAGES, PROMPT, INSTRUCTION) and bool(self.assistant_only)

    def completions_only(self, kind: str | None) -> bool:
        return kind == PROMPT and self.completion_only is not False

    def describe(self, kind: str | None) -> str | None:
        """For the plan. None where every token is a target."""
        if self.completions_only(kind):
            return "the completions"
        return "the answers" if self.answers_only(kind) else None
