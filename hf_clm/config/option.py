"""An option is declared once. Its flag, help text, validation and reference entry follow from that."""

import dataclasses
import typing
from dataclasses import dataclass
from typing import Any


def option(default: Any, help: str, **limits: Any) -> Any:
    """Declare an option. For numbers, `limits` may hold `at_least`, `above`, `below`, and `off`, which is exempt."""
    return dataclasses.field(default=default, metadata={"help": help, **limits})


@dataclass(frozen=True)
class Option:
    name: str
    group: str
    type: Any
    default: Any
    metadata: dict[str, Any]

    @property
    def help(self) -> str:
        return " ".join(self.metadata.get("help", "").replace("%%", "%").split())


def options_of(arguments: type, group: str) -> dict[str, Option]:
    hints = typing.get_type_hints(arguments)
    return {
        field.name: Option(
            field.name,
            group,
            hints[field.name],
            field.default if field.default_factory is dataclasses.MISSING else field.default_factory(),
            dict(field.metadata),
        )
        for field in dataclasses.fields(arguments)
        if field.init
    }
