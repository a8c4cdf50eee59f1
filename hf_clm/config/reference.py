"""`--help` and the options page, both made from the argument classes."""

import textwrap
from enum import Enum

from hf_clm.config import old_names, trl_options, values
from hf_clm.config.arguments import DataArguments, ModelArguments
from hf_clm.config.option import Option
from hf_clm.config.registry import all_options
from hf_clm.config.sweep_options import SWEEP_OPTIONS
from hf_clm.config.training_options import TrainingOptions

_COMMON_OPTIONS = (
    "model_name_or_path",
    "train_file",
    "validation_file",
    "output_dir",
    "run_name",
    "learning_rate",
    "num_train_epochs",
    "max_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "block_size",
    "project",
)
# The options that leave their class's section for one of their own.
_SECTIONS = {
    "Adapters and frozen parts": (
        "lora_r",
        "lora_alpha",
        "lora_dropout",
        "lora_target_modules",
        "lora_modules_to_save",
        "use_dora",
        "use_rslora",
        "peft_config",
        "adapter_name_or_path",
        "load_in_4bit",
        "load_in_8bit",
        "bnb_4bit_quant_type",
        "use_bnb_nested_quant",
        "freeze",
    ),
    "Chats and instructions": (
        "columns",
        "assistant_only_loss",
        "completion_only_loss",
        "chat_template",
        "chat_template_kwargs",
        "prompt_format",
        "add_tokens",
        "eos_token",
    ),
    "Samples": ("block_size", "packing", "too_long", "isolate_documents", "max_train_samples", "max_eval_samples"),
    "Large corpora and object storage": ("token_dtype", "remote_cache_gb", "mirror_to", "mirror_wait_minutes"),
    "Studies": (
        "branch_from",
        "eval_tasks",
        "eval_tasks_limit",
        "eval_tasks_num_fewshot",
        "early_stopping_patience",
        "early_stopping_threshold",
    ),
    "From TRL": trl_options.ONLY_IN_TRL,
}
_USAGE = """\
usage: hf-clm {command} [FILE] [--key value ...]

FILE is JSON or YAML with the keys below. Flags beat the file, and the file beats the defaults.
--key.entry sets one entry of a mapping or a mixture, as in --config_overrides.n_layer 2.
A command or a --config FILE for `trl sft` works too. Add --recipe trl for TRL's defaults and meanings.
On several processes: torchrun --nproc_per_node N -m hf_clm.run [FILE] [--key value ...]"""
_PAGE_HEAD = """\
# Options

`make docs` generates this page from the argument classes. Each key is also a flag.
Every other field of transformers' `TrainingArguments` keeps its name, meaning and default;
`hf-clm train --help` lists them, and [migrating.md](migrating.md) names the few that are refused."""
_MOST_CHOICES_LISTED = 6
# The widths of the two columns of `--help`.
_FLAG_WIDTH = 30
_TEXT_WIDTH = 84


def help_text(command: str) -> str:
    options = all_options()
    sections = _our_options_by_title()
    ours = [option.name for section in sections.values() for option in section]
    sections["From Trainer"] = [option for option in options.values() if option.name not in ours]

    lines = [_USAGE.format(command=command), "", "Most runs need:"]
    for name in _COMMON_OPTIONS:
        lines += _help_lines(options[name])
    for title, section in sections.items():
        lines += ["", f"{title}:"]
        for option in section:
            if option.name not in _COMMON_OPTIONS:
                lines += _help_lines(option)
    lines += ["", "Legacy keys:"]
    for old, new in old_names.LEGACY.items():
        lines.append(_two_columns(f"--{old}", f"--{new}"))
    return "\n".join(lines)


def _help_lines(option: Option) -> list[str]:
    text = option.help
    choices = values.choices(option)
    if 1 < len(choices) <= _MOST_CHOICES_LISTED:
        text += f" One of: {', '.join(choices)}."
    default = _default_as_text(option)
    if default:
        text += f" Default: {default}."

    first_line, *later_lines = textwrap.wrap(text, _TEXT_WIDTH) or [""]
    lines = [_two_columns(f"--{option.name}", first_line)]
    lines += [_two_columns("", line) for line in later_lines]
    return lines


def _two_columns(flag: str, text: str) -> str:
    return f"  {flag:<{_FLAG_WIDTH}}  {text}"


def options_page() -> str:
    """The text of docs/options.md."""
    sections = [_PAGE_HEAD]
    for title, options in _our_options_by_title().items():
        sections.append(_options_section(title, options))
    sections.append(_options_section("Only for `hf-clm sweep`", list(SWEEP_OPTIONS.values())))
    sections.append(_other_names_section())
    sections.append(_no_effect_section())
    return "\n\n".join(sections)


def _options_section(title: str, options: list[Option]) -> str:
    lines = [f"## {title}", "", "| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for option in options:
        has_many_choices = len(values.choices(option)) > _MOST_CHOICES_LISTED
        takes = "a name" if has_many_choices else values.describe(option)
        lines.append(f"| `{option.name}` | {takes} | {_default_as_text(option)} | {option.help} |")
    return "\n".join(lines)


def _other_names_section() -> str:
    lines = ["## Other names", "", "| Key | Stands for |", "|---|---|"]
    for old, renamed in old_names.RENAMED.items():
        lines.append(f"| `{old}` | `{renamed.new}` |")
    lines.append(f"| `{old_names.ORGANIZATION}` | the first part of `hub_model_id` |")
    return "\n".join(lines)


def _no_effect_section() -> str:
    keys_by_reason: dict[str, list[str]] = {}
    for key, reason in (old_names.NO_EFFECT | old_names.REPLACED).items():
        keys_by_reason.setdefault(reason, []).append(f"`{key}`")
    lines = ["## Accepted with a notice, to no effect", "", "| Keys | Why |", "|---|---|"]
    for reason, keys in keys_by_reason.items():
        lines.append(f"| {', '.join(keys)} | {reason} |")
    return "\n".join(lines)


def _our_options_by_title() -> dict[str, list[Option]]:
    return {
        "Model": _declared_by(ModelArguments),
        **_section("Adapters and frozen parts"),
        "Data": _declared_by(DataArguments),
        **_section("Chats and instructions"),
        **_section("Samples"),
        "Training": _declared_by(TrainingOptions),
        **_section("Studies"),
        **_section("From TRL"),
    }


def _section(title: str) -> dict[str, list[Option]]:
    return {title: [all_options()[name] for name in _SECTIONS[title]]}


def _declared_by(arguments_class: type) -> list[Option]:
    """The options in the class's own body, without those that it inherits or that have a section of their own."""
    options = all_options()
    elsewhere = {name for names in _SECTIONS.values() for name in names}
    return [options[name] for name in arguments_class.__annotations__ if name in options.keys() - elsewhere]


def _default_as_text(option: Option) -> str:
    """Empty for an option that has no default to show."""
    default = option.default
    if isinstance(default, Enum):
        default = default.value
    if default in (None, "", []):
        return ""
    if isinstance(default, bool):
        return str(default).lower()
    return str(default)


if __name__ == "__main__":
    print(options_page())
