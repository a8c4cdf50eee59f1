"""`--help` and the options page, both made from the argument classes."""

import textwrap
from collections.abc import Iterator
from enum import Enum

from hf_clm.config import old_names, values
from hf_clm.config.arguments import DataArguments, ModelArguments
from hf_clm.config.option import Option
from hf_clm.config.registry import all_options
from hf_clm.config.training import ClmTrainingArguments

COMMON = (
    *("model_name_or_path", "train_file", "validation_file", "output_dir", "run_name", "learning_rate"),
    *("num_train_epochs", "max_steps", "per_device_train_batch_size", "gradient_accumulation_steps", "block_size"),
    "project",
)
_USAGE = """\
usage: hf-clm {command} [FILE] [--key value ...]

FILE is JSON or YAML with the keys below. Flags beat the file, and the file beats the defaults.
On several processes: torchrun --nproc_per_node N -m hf_clm.run [FILE] [--key value ...]"""


def _sections() -> Iterator[tuple[str, list[Option]]]:
    for title, arguments in (("Model", ModelArguments), ("Data", DataArguments), ("Training", ClmTrainingArguments)):
        yield title, [all_options()[name] for name in arguments.__annotations__ if name in all_options()]


def _default(option: Option) -> str:
    value = option.default.value if isinstance(option.default, Enum) else option.default
    return "" if value in (None, "", []) else str(value).lower() if isinstance(value, bool) else str(value)


def help_text(command: str) -> str:
    options = all_options()
    ours = list(_sections())
    declared = {option.name for _, group in ours for option in group}
    inherited = [option for name, option in options.items() if name not in declared]
    lines = [_USAGE.format(command=command)]
    for title, group in (("Most runs need", [options[name] for name in COMMON]), *ours, ("From Trainer", inherited)):
        lines += ["", f"{title}:"]
        for option in group:
            if option.name in COMMON and title != "Most runs need":
                continue
            default = f" Default: {_default(option)}." if _default(option) else ""
            named = values.choices(option)
            listed = f" One of: {', '.join(named)}." if 1 < len(named) <= 6 else ""
            flag = f"  --{option.name}"
            text = textwrap.wrap(option.help + listed + default, 84) or [""]
            lines += [f"{flag:<32}  {text[0]}", *(" " * 34 + line for line in text[1:])]
    lines += ["", "Legacy keys:", *(f"  --{old:<28}  --{new}" for old, new in old_names.LEGACY.items())]
    return "\n".join(lines)


def options_page() -> str:
    lines = [
        "# Options",
        "",
        "`make docs` generates this page from the argument classes. Each key is also a flag.",
        "Every other field of transformers' `TrainingArguments` keeps its name, meaning and default;",
        "`hf-clm train --help` lists them, and [migrating.md](migrating.md) names the few that are refused.",
    ]
    for title, group in _sections():
        lines += ["", f"## {title}", "", "| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
        for option in group:
            takes = values.describe(option) if len(values.choices(option)) <= 6 else "a name"
            lines.append(f"| `{option.name}` | {takes} | {_default(option)} | {option.help} |")
    lines += ["", "## Other names", "", "| Key | Stands for |", "|---|---|"]
    lines += [f"| `{old}` | `{renamed.new}` |" for old, renamed in old_names.RENAMED.items()]
    lines += [f"| `{old_names.ORGANIZATION}` | the first part of `hub_model_id` |"]
    lines += ["", "## Accepted with a notice, to no effect", "", "| Keys | Why |", "|---|---|"]
    idle = {**old_names.NO_EFFECT, **old_names.REPLACED}
    for reason in dict.fromkeys(idle.values()):
        lines.append(f"| {', '.join(f'`{key}`' for key in idle if idle[key] == reason)} | {reason} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(options_page())
