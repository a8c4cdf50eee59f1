"""The option `prompt_format`: a text with the names of columns in braces. Nothing in it is evaluated."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from hf_clm.errors import UserError

# A shell hands on \n as two characters, and so does YAML outside double quotes.
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\\n": r"\n"}
_SPECIAL = re.compile(r"(\{\{|\}\}|\\\\n|\\n|\{[^{}]*\}|[{}])")
_FIELD = re.compile(r"\{(\w(?:[\w -]*\w)?)\}")
_MAX_SHOWN_CHARACTERS = 40


class PromptFormat(NamedTuple):
    texts: tuple[str, ...]  # before each field, and after the last
    fields: tuple[str, ...]

    @classmethod
    def parse(cls, prompt_format: str) -> "PromptFormat":
        texts = [""]
        fields = []
        for piece in _SPECIAL.split(prompt_format):
            if piece in _ESCAPES:
                texts[-1] += _ESCAPES[piece]
            elif field := _FIELD.fullmatch(piece):
                fields.append(field[1])
                texts.append("")
            elif "{" in piece or "}" in piece:
                raise UserError(
                    f"prompt_format: {piece[:_MAX_SHOWN_CHARACTERS]!r} is no field. A field is only a column's name "
                    "in braces, such as {instruction}. For a brace itself, write {{ or }}."
                )
            else:
                texts[-1] += piece
        return cls(tuple(texts), tuple(fields))

    def filled(self, values: Mapping[str, str]) -> str:
        pieces = [self.texts[0]]
        for field, text_after in zip(self.fields, self.texts[1:], strict=True):
            pieces += [values[field], text_after]
        return "".join(pieces)
