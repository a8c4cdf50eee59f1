"""Hiding two warnings that importing transformers prints where torchao is installed. Neither concerns hf-clm."""

import logging


def silence() -> None:
    _drop_messages("torchao", containing="Failed to load")
    _drop_messages("torch.utils._pytree", containing="is an Enum subclass")


def _drop_messages(logger: str, containing: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: containing not in record.getMessage())
