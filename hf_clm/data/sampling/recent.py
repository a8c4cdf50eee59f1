"""A small cache for what takes long to draw."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """The values of the keys that were met last. Threads may share it, and a pickled one is empty."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, Value] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Recent, (self._size,)

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        values = self._values  # It is never changed, only replaced.
        if key not in values:
            values = dict([*values.items(), (key, make())][-self._size :])
            self._values = values
        return values[key]
