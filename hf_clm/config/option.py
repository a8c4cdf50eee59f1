"""An option is declared once. Its flag, help text, validation and reference entry follow from that."""

import dataclasses
import typing
from dataclasses import dataclass
from typing import TypedDict, TypeVar, Unpack

from hf_clm.system.types import Json, JsonObject

T = TypeVar("T")


class Limits(TypedDict, total=False):
    """What an option's value must satisfy, beyond its type."""

    at_least: float
    above: float
    below: float
    off: float  # The number that turns the option off. The other limits do not apply to it.
    choices: list[str]


def option(default: T, help: str, **limits: Unpack[Limits]) -> T:
    """Declare an option as a field of an arguments dataclass."""
    return dataclasses.field(default=default, metadata={"help": help, **limits})


@dataclass(frozen=True)
class Option:
    name: str
    group: str  # "model", "data", "training" or "trl"
    type: object  # the field's type hint
    default: Json
    metadata: JsonObject  # the help text and the Limits

    @property
    def help(self) -> str:
        # Trainer writes its help for argparse, which needs a percent sign doubled.
        text = self.metadata.get("help", "").replace("%%", "%")
        return " ".join(text.split())


def options_of(arguments_class: type, group: str) -> dict[str, Option]:
    """The options that an arguments dataclass declares or inherits, by name."""
    hints = typing.get_type_hints(arguments_class)
    options = {}
    for field in dataclasses.fields(arguments_class):
        if field.init:
            options[field.name] = Option(
                name=field.name,
                group=group,
                type=hints[field.name],
                default=_default_of(field),
                metadata=dict(field.metadata),
            )
    return options


def _default_of(field: dataclasses.Field[object]) -> object:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()
