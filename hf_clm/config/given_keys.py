"""Telling the values that the user gave from those that were filled in for them.

The arguments' fields show settled values, since Trainer reads them. But a settled value can mean something else when it
is given: `warmup_steps` reads 0 under the default warm-up, and `warmup_steps=0` asks for none.
"""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from transformers.trainer_pt_utils import AcceleratorConfig

RECORD = "_filled_in"
_HANDED_ON = "_handed_on"  # where an instance keeps its predecessor's record, from __new__ until it settles


@dataclass(repr=False)
class RemembersGivenKeys:
    """List this class last among the bases of a dataclass, which makes its field the first one."""

    # For each field that settling changed: the value before, and the value after. It is a field so that
    # dataclasses.replace and asdict hand it on. It is never edited in place, since copies of the arguments share it.
    _filled_in: dict[str, tuple[object, object]] | None = dataclasses.field(
        default=None, kw_only=True, compare=False, repr=False
    )

    def __new__(cls, *positional: object, **keywords: object) -> Self:
        instance = super().__new__(cls)
        record = keywords.get(RECORD)
        if isinstance(record, dict):
            # dataclasses.replace passes its caller's changes first, and then the other fields in order. So the keywords
            # ahead of the record were given, even where they repeat a settled value.
            names = list(keywords)
            changed = names[: names.index(RECORD)]
            vars(instance)[_HANDED_ON] = {name: values for name, values in record.items() if name not in changed}
        return instance

    def __setattr__(self, name: str, value: object) -> None:
        """A value that is assigned later counts as given."""
        super().__setattr__(name, value)
        if self._filled_in and name in self._filled_in:
            self._filled_in = {key: values for key, values in self._filled_in.items() if key != name}

    def as_given(self, name: str) -> Any:
        """A field's value before settling: what the user gave, or else the declared default."""
        value = getattr(self, name)
        if self._filled_in and name in self._filled_in:
            before, after = self._filled_in[name]
            if value == after:  # otherwise the user has edited it in place
                return before
        return value

    @contextmanager
    def settling(self) -> Iterator[None]:
        """Start from the values as they were given, and record which fields the block changes."""
        if _HANDED_ON in vars(self):
            self._filled_in = vars(self).pop(_HANDED_ON)
        names = [field.name for field in dataclasses.fields(self) if field.init and field.name != RECORD]
        given = {name: self.as_given(name) for name in names}
        self._filled_in = None
        for name, value in given.items():
            setattr(self, name, _snapshot(value))  # Trainer edits some mappings in place
        yield
        self._filled_in = {
            name: (_snapshot(before), _snapshot(getattr(self, name)))
            for name, before in given.items()
            if before != getattr(self, name)
        }


def _snapshot(value: object) -> object:
    return copy.deepcopy(value) if isinstance(value, dict | list | AcceleratorConfig) else value
