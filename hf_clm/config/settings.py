"""The settings of one run: flags over the file over the defaults, each with where it came from."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_clm.config import accelerate_launch, args_file, files, flags, old_names, rules, values
from hf_clm.config.arguments import DataArguments, ModelArguments
from hf_clm.config.option import Option
from hf_clm.config.overrides import parse as parse_overrides
from hf_clm.config.registry import SECRETS, all_options
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.errors import UserError, raise_all, suggestion

_OF_TRAINERS_LOOP = (
    "eval_do_concat_batches",
    "eval_use_gather_object",
    "eval_accumulation_steps",
    "include_for_metrics",
    "prediction_loss_only",
    "batch_eval_metrics",
)


@dataclass
class Settings:
    given: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def _group(self, group: str) -> dict[str, Any]:
        return {name: value for name, value in self.given.items() if all_options()[name].group == group}

    @property
    def model(self) -> ModelArguments:
        return ModelArguments(**self._group("model"))

    @property
    def data(self) -> DataArguments:
        return DataArguments(**self._group("data"))

    def get(self, name: str) -> Any:
        return self.given.get(name, all_options()[name].default)

    def training_arguments(self, **changes: Any) -> ClmTrainingArguments:
        """Build them. This joins the process group, so every rank must call it."""
        return ClmTrainingArguments(**{**rules.fit_batch(self._group("training")), **changes})


def from_command_line(argv: Sequence[str], defaults: Mapping[str, Any] | None = None) -> Settings:
    """`defaults` stand in for a settings file, where a command takes none."""
    line = flags.split(argv, _flag_kind, _is_settings_file)
    if defaults is not None and line.file is not None:
        line.problems.append(f"{line.file} is one argument too many. Write a setting as --key value.")
    overrides = [(name, value, f"--{name}") for name, value in line.flags]
    return load(line.file if defaults is None else defaults, overrides, line.problems)


def from_python(
    config: str | Path | Mapping[str, Any] | None,
    keys: Mapping[str, Any],
    objects: Iterable[str],
    *,
    uses_trainers_loop: bool = False,
) -> Settings:
    overrides = [(name, value, "argument") for name, value in keys.items()]
    return load(
        Path(config).expanduser() if isinstance(config, str) else config,
        overrides,
        [],
        objects,
        uses_trainers_loop=uses_trainers_loop,
    )


def load(
    config: Path | Mapping[str, Any] | None,
    overrides: Sequence[tuple[str, Any, str]],
    problems: Sequence[str] = (),
    objects: Iterable[str] = (),
    *,
    uses_trainers_loop: bool = False,
) -> Settings:
    """Read, translate and check everything, and raise all the problems together.

    `objects` names the keys whose place is taken by an object from Python, or that the command does not need.
    With `uses_trainers_loop`, the user's own code is evaluated by Trainer's loop, whose options then have an effect.
    """
    top, bottom = _Layer(uses_trainers_loop), _Layer(uses_trainers_loop)
    for name, value, origin in overrides:
        top.add(name, value, origin)
    if config is not None:
        bottom.add_file(config, top)
    settings = Settings({**bottom.values, **top.values}, {**bottom.origins, **top.origins})
    for name in set(bottom.values) & set(top.values):
        if name in ("config_overrides", "accelerator_config", "fsdp_config") and all(
            isinstance(layer.values[name], dict) for layer in (bottom, top)
        ):
            settings.given[name] = {**bottom.values[name], **top.values[name]}
    # A flag beats the file also where the two say the same thing under different keys.
    for ours, theirs in (("max_steps", "max_tokens"), ("gradient_accumulation_steps", "global_batch_size")):
        for winner, loser in ((ours, theirs), (theirs, ours)):
            if winner in top.values and loser not in top.values:
                settings.given.pop(loser, None)
    settings.given = {name: value for name, value in settings.given.items() if value is not None}
    if organization := top.organization or bottom.organization:
        name = settings.given.get("hub_model_id") or Path(settings.given.get("output_dir", "model")).name
        settings.given["hub_model_id"] = f"{organization}/{name.split('/')[-1]}"
        settings.origins["hub_model_id"] = old_names.ORGANIZATION
    _add_implied(settings)
    unsound = {*objects, *top.rejected, *bottom.rejected}
    found = [*problems, *bottom.problems, *top.problems]
    raise_all([*found, *rules.problems(settings.given, settings.origins, unsound)])
    settings.notices = list(dict.fromkeys([*bottom.notices(), *top.notices(), *rules.idle_keys(settings.given)]))
    return settings


def _add_implied(settings: Settings) -> None:
    """Settings that are stated elsewhere: to the launcher, or as transformers 4 took one in the model's config."""
    for name, value in accelerate_launch.backend_settings(settings.given).items():
        settings.given[name] = values.convert(all_options()[name], value)
        settings.origins[name] = "accelerate launch"
    in_config = parse_overrides(settings.given.get("config_overrides")).get("gradient_checkpointing")
    if in_config is True and "activation_checkpointing" not in settings.given:
        settings.given["activation_checkpointing"] = True
        settings.origins["activation_checkpointing"] = "config_overrides"


class _Layer:
    """One file, or one command line. Within it a setting may have only one value."""

    def __init__(self, uses_trainers_loop: bool) -> None:
        self.uses_trainers_loop = uses_trainers_loop
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self.problems: list[str] = []
        self.rejected: set[str] = set()
        self.organization: str | None = None
        self._spelled: dict[str, str] = {}
        self._renamed: list[str] = []
        self._idle: dict[str, list[str]] = {}

    def add_file(self, config: Path | Mapping[str, Any], top: "_Layer") -> None:
        if isinstance(config, Path):
            legacy = {old: top.values[new] for old, new in old_names.LEGACY.items() if new in top.values}
            mapping = files.read_mapping(config, {**top.values, **legacy})
            lines, helpers = files.key_lines(config), files.interpolated_keys(config)
        else:
            mapping, lines, helpers = dict(config), {}, set()
        label = str(config) if isinstance(config, Path) else "config"
        for name, value in args_file.given_keys(mapping, label).items():
            origin = f"{label}, line {lines[name]}" if name in lines else label
            if isinstance(value, str) and value == "???":  # OmegaConf's mark for a value still to be given
                if getattr(old_names.RENAMED.get(name), "new", name) not in top.values:
                    self.problems.append(f"{origin}: {name} has no value yet. Fill it in, or pass --{name}.")
            elif name not in helpers or _flag_kind(name) != "unknown":
                self.add(name, value, origin)
        for legacy_key, defaults in old_names.LEGACY_DEFAULTS.items():
            for name, value in defaults.items():
                if mapping.get(legacy_key) is not None and self.values.get(name) is None:
                    self.values[name], self.origins[name] = value, f"implied by {legacy_key}"

    def add(self, key: str, value: Any, origin: str) -> None:
        options = all_options()
        where = "" if origin.startswith("--") or origin == "argument" else f"{origin}: "
        shown = origin if origin.startswith("--") else key
        if key == old_names.ORGANIZATION:
            self.organization = value
            self._renamed += [f"{key} is now part of hub_model_id."] if value else []
            return
        if key in old_names.NO_EFFECT:
            self._idle.setdefault(old_names.NO_EFFECT[key], []).append(key)
            return
        renamed = old_names.RENAMED.get(key)
        name, _, inner = (renamed.new if renamed else key).partition(".")
        if name not in options:
            known = [*options, *old_names.RENAMED]
            hint = suggestion(key, known) or " `hf-clm train --help` lists the keys."
            self.problems.append(f"{where}unknown key {shown if shown != key else repr(key)}.{hint}")
            return
        try:
            value = self._typed(key, value, options[name], renamed)
        except ValueError as error:
            reason = "must be text." if name in SECRETS else error
            self.problems.append(f"{where}{shown} {reason}")
            self.rejected.add(name)
            return
        if value is None and renamed and not renamed.quiet:
            return
        if key == "local_rank":  # the deepspeed launcher adds it; the environment has the same
            return
        if inner:
            known_entries = self.values.get(name) or {}
            if isinstance(known_entries, str):
                known_entries = files.read_mapping(Path(known_entries))
            self.values[name], self.origins[name] = {**known_entries, inner: value}, origin
        elif (
            name in old_names.REPLACED
            and not (self.uses_trainers_loop and name in _OF_TRAINERS_LOOP)
            and value != options[name].default
        ):
            self._idle.setdefault(old_names.REPLACED[name], []).append(key)
        else:
            self._store(name, value, key, origin, where)

    def _typed(self, key: str, value: Any, option: Option, renamed: old_names.Renamed | None) -> Any:
        if value is None or (option.name in SECRETS and value == f"<{key.upper()}>"):
            return None  # Trainer writes that placeholder when it saves its arguments
        if renamed:
            if renamed.type is not None:
                value = values.convert(Option(key, "", renamed.type | None, None, {}), value)
            value = None if value is None else renamed.translate(value)
            if value is not None and not renamed.quiet:
                self._renamed.append(f"{key} is now called {renamed.new}.")
            if value is None or "." in renamed.new:
                return value
        if isinstance(value, str) and (new := old_names.RENAMED_VALUES.get((option.name, value))):
            self._renamed.append(f"{key} {value} is now called {new}.")
            value = new
        if option.name == "token" and isinstance(value, bool):
            return None  # true meant the saved login, which is used anyway
        return values.convert(option, value)

    def _store(self, name: str, value: Any, key: str, origin: str, where: str) -> None:
        earlier = self.values.get(name)
        if name in ("accelerator_config", "fsdp_config") and isinstance(earlier, dict) and isinstance(value, dict):
            value = {**earlier, **value}
        elif earlier is not None and earlier != value and self._spelled.get(name, key) != key:
            # Saved transformers 4 arguments hold `warmup_steps: 0` beside the ratio that was really used.
            if name == "warmup_steps" and not (earlier and value):
                value = earlier or value
            elif value is None:
                return
            else:
                both = "different values" if name in SECRETS else f"{earlier!r} and {value!r}"
                self.problems.append(
                    f"{where}{self._spelled[name]} and {key} are one setting, given as {both}. Keep one of them."
                )
        self.values[name], self.origins[name], self._spelled[name] = value, origin, key

    def notices(self) -> list[str]:
        idle = [
            f"{' and '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}."
            for reason, keys in self._idle.items()
        ]
        return [*self._renamed, *idle]


def _flag_kind(key: str) -> str:
    if key in old_names.NO_EFFECT:
        return "switch"
    if key == old_names.ORGANIZATION:
        return "value"
    renamed = old_names.RENAMED.get(key)
    option = all_options().get(renamed.new.partition(".")[0] if renamed else key)
    if option is None:
        return "unknown"
    kinds = values.base_types(dataclasses.replace(option, type=renamed.type) if renamed and renamed.type else option)
    return "switch" if bool in kinds else "list" if list in kinds else "value"


def _is_settings_file(path: Path, after: str) -> bool:
    """For a file at the end of the list flag `after`. Data may be JSON or YAML too, so there its keys decide."""
    if old_names.LEGACY.get(after, after) not in ("train_file", "validation_file"):
        return True
    try:
        keys = list(files.read_mapping(path))
    except UserError:  # rows of data, or settings with a mistake that deserves its own message
        try:
            keys = list(files.key_lines(path))
        except UserError:
            return False
        if not keys:
            return False
    return 2 * sum(_flag_kind(key) != "unknown" for key in keys) > len(keys) or not keys
