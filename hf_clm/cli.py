"""The hf-clm command. Nothing heavy is imported until a command needs it."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

from hf_clm import __version__
from hf_clm.errors import UserError, suggestion
from hf_clm.system.exit_status import exit_status

_COMMANDS = {
    "train": ("run", "[FILE] [--key value ...]", "Train, or continue where the same command left off."),
    "check": (
        "commands.check",
        "[FILE] [--key value ...]",
        "Validate a run and print its plan, memory and disk. --measure times a few steps.",
    ),
    "prepare": (
        "commands.prepare",
        "[FILE] [--key value ...]",
        "Tokenize a run's data ahead of it, and print the ledger.",
    ),
    "eval": (
        "commands.evaluate",
        "MODEL --validation_file PATH",
        "Score a model, or compare the epochs of a run folder.",
    ),
    "report": ("commands.report", "RUN [RUN ...]", "Write an HTML page about one run or several."),
    "quickstart": ("run", "[--key value ...]", "Train a tiny model on Python's own source, in about two minutes."),
}


def usage() -> str:
    lines = [f"  {name + ' ' + arguments:<36}{purpose}" for name, (_, arguments, purpose) in _COMMANDS.items()]
    return "\n".join(
        [
            "usage: hf-clm COMMAND ...",
            "",
            "Trains causal language models on the Hugging Face Trainer.",
            "",
            *lines,
            "",
            "For example:",
            "  hf-clm train --model_name_or_path distilbert/distilgpt2 --train_file notes.txt",
            "  torchrun --nproc_per_node 2 -m hf_clm.run config.yaml --learning_rate 3e-4",
            "",
            "`hf-clm COMMAND --help` lists a command's options, and `hf-clm --version` prints the version.",
        ]
    )


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] in ([], ["-h"], ["--help"], ["help"], ["--version"]):
        print(f"hf-clm {__version__}" if arguments == ["--version"] else usage())
        return 0
    return exit_status(lambda: _dispatch(arguments[0], arguments[1:]))


def _dispatch(name: str, arguments: list[str]) -> int:
    if name not in _COMMANDS:
        raise UserError(f"unknown command {name!r}.{suggestion(name, _COMMANDS) or ' To train: hf-clm train ' + name}")
    if name in ("train", "prepare", "quickstart") and {"-h", "--help"} & set(arguments):
        from hf_clm.config.reference import help_text

        print(help_text(name))
        return 0
    if name == "quickstart":
        arguments = [str(Path(__file__).with_name("quickstart.json")), *arguments]
    return _load(_COMMANDS[name][0]).command(arguments)


def _load(module: str) -> ModuleType:
    """The libraries create millions of lasting objects, and searching them for garbage takes seconds."""
    first = "torch" not in sys.modules
    gc.disable()
    try:
        return import_module(f".{module}", __package__)
    finally:
        if first:
            gc.freeze()
            atexit.register(gc.unfreeze)  # extension modules report frozen objects as leaks
        gc.enable()
