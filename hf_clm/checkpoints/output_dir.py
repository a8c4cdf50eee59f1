"""The folder that a trainer's arguments name."""

from pathlib import Path

from transformers import TrainingArguments


def output_dir_of(args: TrainingArguments) -> Path:
    """The field may be given as None, but the arguments fill it in when they are made."""
    assert args.output_dir is not None
    return Path(args.output_dir)
