"""What the user has asked of a sweep, and from that the settings of any trial."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hf_clm.config import flags, launch, overrides, settings, values
from hf_clm.config.args_file import to_json_value
from hf_clm.config.files import SettingsFile
from hf_clm.config.flags import CommandLine, Flag, Kind
from hf_clm.config.folder import DEFAULT_ROOT, folder_named_by
from hf_clm.config.layer import Layer, kind_of_key
from hf_clm.config.settings import Settings
from hf_clm.config.sweep_options import SWEEP_OPTIONS, SweepOptions, is_sweep_key
from hf_clm.errors import UserError, missing_package, raise_all
from hf_clm.sweep import space
from hf_clm.sweep.space import Space
from hf_clm.system.types import Json, JsonObject

_NUMBERS_WITH_COMMAS = re.compile(r"-?[\d.][\d.eE+-]*(,-?[\d.][\d.eE+-]*)+")
_DEFAULT_TRIALS = 20
_LARGEST_GRID = 1000
_LONGEST_VALUE_SHOWN = 60  # characters
_HOW_TO_SWEEP = (
    "Add `sweep: {learning_rate: [1e-4, 3e-4]}` to the settings file, or pass `--sweep.learning_rate 1e-4 3e-4`."
)


@dataclass(frozen=True)
class SweepRequest:
    file: SettingsFile | None
    flags: list[Flag]  # those that all trials get
    options: SweepOptions
    space: Space

    @property
    def is_grid(self) -> bool:
        return self.options.sweep_trials is None and not space.has_range(self.space)

    @property
    def prunes(self) -> bool:
        return not self.is_grid if self.options.sweep_pruning is None else self.options.sweep_pruning

    @property
    def trial_count(self) -> int:
        return space.grid_size(self.space) if self.is_grid else self.options.sweep_trials or _DEFAULT_TRIALS

    @cached_property
    def foreseen(self) -> list[JsonObject]:
        """The swept values that are checked before the start: a whole grid, or a cross-section for Optuna."""
        return space.grid(self.space) if self.is_grid else space.cross_section(self.space)

    @cached_property
    def shared(self) -> Settings:
        """Any trial's settings, for asking about those that are not swept."""
        return self.settings_of(self.foreseen[0])

    @property
    def folder(self) -> Path:
        return folder_named_by(self.shared.in_effect) or DEFAULT_ROOT / (self.file.path.stem if self.file else "sweep")

    def settings_of(self, swept: Mapping[str, Json]) -> Settings:
        """The swept values are put over the file as flags are, so that a `${key}` in it sees them."""
        top = _layer_of(self.flags)
        top.swept = dict(swept)
        origins = {}
        for dimension in self.space:
            top.swept[dimension.spelling] = swept[dimension.key]
            origins[dimension.key] = dimension.origin
        for key, value in swept.items():
            if kind_of_key(key) != "unknown":  # Otherwise it is a variable.
                top.add(key, value, origin=origins.get(key, "sweep"))
        with launch.planning_for(self.options.sweep_processes):
            return settings.load(self.file, top)

    def settings_of_trial(self, name: str, swept: Mapping[str, Json]) -> Settings:
        """With a folder of its own, and without the keys that the sweep itself acts on."""
        trial = self.settings_of(swept)
        for key in ("run_name", "max_minutes", "overwrite_cache"):
            trial.given.pop(key, None)
        trial.give("output_dir", str(self.folder / name), origin="sweep")
        return trial

    def needs_launcher(self, trial: Settings) -> bool:
        return self.options.sweep_processes > 1 or launch.is_needed_for_one_process(trial.in_effect)


def read(argv: Sequence[str]) -> SweepRequest:
    """Raises unless the settings of each foreseen trial are valid. It loads no model and reads no data."""
    line = _split(argv)
    raise_all(line.problems)
    file = SettingsFile.read(line.file) if line.file else None
    own_flags = [flag for flag in line.flags if is_sweep_key(flag.name)]
    shared_flags = [flag for flag in line.flags if not is_sweep_key(flag.name)]
    top = _layer_of(shared_flags)
    raise_all(top.problems)

    stated = file.mapping(top.seen_by_file(), is_wanted=is_sweep_key) if file else {}
    options = _options(stated, file, own_flags)
    if not options.sweep:
        raise UserError(f"{line.file or 'the command'} has nothing to sweep. {_HOW_TO_SWEEP}")
    swept = space.parse(
        options.sweep,
        origin_of=lambda spelling: _origin(spelling, file, own_flags),
        variables=file.interpolated_keys() if file else set(),
    )
    request = SweepRequest(file, flags=shared_flags, options=options, space=swept)
    raise_all(_problems_of_sweep(request, top))
    raise_all(_problems_of_trials(request))
    return request


def described(swept: Mapping[str, Json]) -> str:
    """As in "learning_rate 0.001, packing true"."""
    return ", ".join(f"{key} {shown(value)}" for key, value in swept.items())


def shown(value: Json) -> str:
    plain = to_json_value(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE_SHOWN else text[: _LONGEST_VALUE_SHOWN - 1] + "…"


def _split(argv: Sequence[str]) -> CommandLine:
    """Swept values may be JSON or YAML files, such as DeepSpeed's. After the settings file, none is taken for it."""
    starts_with_file = bool(argv) and not argv[0].startswith("-")

    def is_settings_file(path: Path, list_key: str) -> bool:
        return not starts_with_file and settings.is_settings_file(path, list_key.removeprefix("sweep."))

    line = flags.split(argv, _kind_of_key, is_settings_file)
    for place, flag in enumerate(line.flags):
        if flag.name.startswith("sweep."):
            key, dot, entry = flag.name.removeprefix("sweep.").partition(".")
            if kind_of_key(key.replace("-", "_")) != "unknown":  # A variable's name may have a dash.
                line.flags[place] = flag._replace(name=f"sweep.{key.replace('-', '_')}{dot}{entry}")
    return line


def _layer_of(given_flags: Sequence[Flag]) -> Layer:
    layer = Layer()
    for flag in given_flags:
        layer.add(flag.name, flag.value, origin=f"--{flag.name}")
    return layer


def _kind_of_key(key: str) -> Kind:
    if key.startswith("sweep."):
        return "list"
    if key in SWEEP_OPTIONS:
        return "switch" if key == "sweep_pruning" else "value"
    return kind_of_key(key)


def _options(in_file: JsonObject, file: SettingsFile | None, own_flags: Sequence[Flag]) -> SweepOptions:
    """Flags beat the file. `--sweep.KEY` replaces one key of the mapping, and `--sweep` all of it."""
    stated = []
    for key, value in in_file.items():
        stated.append((key, value, f"{file.place_of(key)}: {key}" if file else key))
    for flag in own_flags:
        value = _values_of(flag) if flag.name.startswith("sweep.") else flag.value
        stated.append((flag.name, value, f"--{flag.name}"))

    given: JsonObject = {}
    for key, value, label in stated:
        if key.startswith("sweep."):
            given["sweep"] = given.get("sweep", {}) | {key.removeprefix("sweep."): value}
        elif key not in SWEEP_OPTIONS:
            raise UserError(f"{label} is an unknown key. `hf-clm sweep --help` lists those of a sweep.")
        elif value is not None:
            try:
                given[key] = values.convert(SWEEP_OPTIONS[key], value)
            except ValueError as error:
                advice = f" {_HOW_TO_SWEEP}" if key == "sweep" else ""
                raise UserError(f"{label} {error}{advice}") from None
    return SweepOptions(**given)


def _values_of(flag: Flag) -> Json:
    """What follows `--sweep.KEY`: several values, or a range such as min=1e-5,max=1e-3,log=true, or JSON for either."""
    words = flag.value if isinstance(flag.value, list) else [str(flag.value)]
    if words[0].startswith(("min=", "max=", "log=", "step=")):
        pairs = [pair.partition("=") for word in words for pair in word.split(",") if pair]
        return {name: value for name, _, value in pairs}
    if len(words) == 1 and isinstance(overrides.literal(words[0]), list | dict):
        return overrides.literal(words[0])
    if len(words) == 1 and _NUMBERS_WITH_COMMAS.fullmatch(words[0]):
        raise UserError(f"--{flag.name} takes its values with spaces between them: {words[0].replace(',', ' ')}")
    key = flag.name.removeprefix("sweep.")
    has_a_type = "." not in key and kind_of_key(key) != "unknown"  # Then a revision such as 1.10 stays text.
    return words if has_a_type else [overrides.literal(word) for word in words]


def _origin(spelling: str, file: SettingsFile | None, own_flags: Sequence[Flag]) -> str:
    if file is None or any(flag.name == "sweep" or flag.name == f"sweep.{spelling}" for flag in own_flags):
        return "the command line"
    first_line = file.key_lines().get("sweep", 1)
    is_spelled_out = spelling in file.key_lines(first_line)  # Otherwise it is written as nested mappings.
    return file.place_of(spelling if is_spelled_out else spelling.rpartition(".")[2], first_line)


def _problems_of_sweep(request: SweepRequest, top: Layer) -> list[str]:
    problems = []
    given_by_flags = {*top.values, *(entry.key for entry in top.entries)}
    for dimension in request.space:
        if dimension.key in given_by_flags:
            problems.append(f"{dimension.spelling} is both swept and given as a flag. Keep one of them.")
    size = space.grid_size(request.space)
    if request.is_grid and size > _LARGEST_GRID:
        problems.append(
            f"the grid has {size:,} trials, and {_LARGEST_GRID:,} is the most. Shorten the lists, or set sweep_trials."
        )
    if not request.is_grid or request.prunes:
        needed_by = "sweep_pruning" if request.is_grid else "a sweep with a range or sweep_trials"
        problems += missing_package("optuna", needed_by, install="pip install 'hf-clm[sweep]'")
    return problems


def _problems_of_trials(request: SweepRequest) -> list[str]:
    """A problem that only some trials have is named once, with the first of them."""
    trials_by_problem: dict[str, list[JsonObject]] = {}
    shared = set()
    mirrors = set()
    for swept in request.foreseen:
        try:
            trial = request.settings_of(swept)
            _refuse_what_no_trial_can_do(trial)
        except UserError as error:
            trials_by_problem.setdefault(str(error), []).append(swept)
        else:
            shared.add((trial.get("output_dir"), trial.get("run_name")))
            mirrors.add(trial.get("mirror_to"))
    problems = []
    for problem, trials in trials_by_problem.items():
        is_common = len(trials) == len(request.foreseen)
        problems.append(problem if is_common else f"with {described(trials[0])}: {problem}")
    if len(shared) > 1:
        problems.append("output_dir and run_name name the sweep's folder, so they cannot refer to a swept key.")
    if len(mirrors) > 1:
        problems.append("mirror_to must be the same for all trials. Each gets a folder of its own there.")
    return problems


def _refuse_what_no_trial_can_do(trial: Settings) -> None:
    given = trial.in_effect
    if not given.get("do_train", not given.get("do_eval")):
        raise UserError("a sweep's trials train, and these settings only evaluate. Set do_train.")
    if given.get("push_to_hub"):
        raise UserError("push_to_hub would upload every trial. Remove it, and pass it when you train the best.")
    if given.get("resume_from_checkpoint") is False:
        raise UserError(
            "resume_from_checkpoint false would keep a stopped sweep from going on. Remove it. "
            "To start over, remove the sweep's folder or choose another output_dir."
        )
