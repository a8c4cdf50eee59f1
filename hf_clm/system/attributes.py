"""Changing an object for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(subject: object, **stand_ins: object) -> Iterator[None]:
    """Within this, `subject` has these attributes. Its class's `__setattr__` does not see them come and go."""
    attributes = vars(subject)
    own = {name: attributes[name] for name in stand_ins if name in attributes}
    attributes.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del attributes[name]
        attributes.update(own)
