"""The settings of a command that only reads a run's data, on a machine that need not be able to train."""

import dataclasses
from collections.abc import Sequence

from hf_clm.config import flags
from hf_clm.config.layer import kind_of_key
from hf_clm.config.registry import SECRETS, all_options
from hf_clm.config.settings import Settings, from_command_line, is_settings_file
from hf_clm.errors import UserError

_KEYS_THAT_NEED_A_GPU = ("tf32", "fp8")
_KEYS_FOR_QUANTIZING = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
# Of all the training options, only these bear on a corpus or on what is printed.
_TRAINING_KEYS = ("recipe", "do_eval", "eval_strategy", "branch_from", "log_level", "disable_tqdm")
_MODEL_KEYS = ("model_name_or_path", "config_name", "model_type", "adapter_name_or_path")
_TOKENIZER_KEYS = ("tokenizer_name", "train_tokenizer_vocab_size")


def settings_for_any_machine(argv: Sequence[str]) -> Settings:
    settings = from_command_line(argv)
    for key in _KEYS_THAT_NEED_A_GPU:
        settings.given.pop(key, None)
    return settings


def refuse_streaming(settings: Settings) -> None:
    if settings.get("streaming"):
        raise UserError(
            "streaming reads the data as it trains, so there is nothing to prepare. Pass --streaming false."
        )


def settings_for_a_corpus(argv: Sequence[str]) -> Settings:
    """Only what decides the tokens. A corpus serves any batch, backend or length of run, and needs no model."""
    settings = from_command_line(argv, not_needed=["model_type", "max_steps"])
    refuse_streaming(settings)
    given = {key: value for key, value in settings.given.items() if _bears_on_a_corpus(key)}
    implied = {key: value for key, value in settings.implied.items() if _bears_on_a_corpus(key)}
    implied |= {"do_train": False, "use_cpu": True}
    if given.keys().isdisjoint(_MODEL_KEYS):
        if given.keys().isdisjoint(_TOKENIZER_KEYS):
            raise UserError("no tokenizer is given. Set model_name_or_path or tokenizer_name.")
        implied["model_type"] = "llama"  # Any would do, since it takes its vocabulary from the tokenizer.
    return dataclasses.replace(settings, given=given, implied=implied)


def arguments_to_repeat(argv: Sequence[str]) -> list[str]:
    """The command line without its secrets, and without the keys that a corpus does not depend on."""
    line = flags.split(argv, kind_of_key, is_settings_file)
    words = [str(line.file)] if line.file else []
    for name, value in line.flags:
        key = name.partition(".")[0]
        if key in SECRETS or (key in all_options() and not _bears_on_a_corpus(key)):
            continue
        values = [str(value).lower()] if isinstance(value, bool) else [value] if isinstance(value, str) else value
        words += [f"--{name}", *values]
    return words


def _bears_on_a_corpus(key: str) -> bool:
    if all_options()[key].group == "training":
        return key in _TRAINING_KEYS
    return key not in _KEYS_FOR_QUANTIZING
