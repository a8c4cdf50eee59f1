"""What a sweep varies: the `sweep` mapping, under today's names and in its options' types."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import TypeAlias

from hf_clm.config import overrides, values
from hf_clm.config.layer import Layer, kind_of_key
from hf_clm.config.option import Option
from hf_clm.config.registry import SECRETS, all_options
from hf_clm.config.sweep_options import is_sweep_key
from hf_clm.errors import UserError, raise_all, suggestion
from hf_clm.system.types import Json, JsonObject

_RANGE_TYPES = {"min": float, "max": float, "step": float, "log": bool}
# Keys by which other tools spell a range or a list.
_FOREIGN_RANGE_KEYS = ("low", "high", "values", "value", "distribution")
_SHARED_BY_ALL_TRIALS = ("output_dir", "run_name", "max_minutes", *SECRETS)
# These take a share of the run below 1, and a number of steps above.
_STEPS_OR_SHARE = ("warmup_steps", "eval_steps", "save_steps", "logging_steps")
_FORMS = "Give a list such as [1, 2], or a range such as {min: 1e-5, max: 1e-3, log: true}."


@dataclass(frozen=True)
class Choices:
    values: list[Json]


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_integer: bool = False
    log: bool = False
    step: float | None = None


@dataclass(frozen=True)
class Dimension:
    key: str  # an option, an entry of one, or a variable that the file refers to as ${key}
    spelling: str  # the key as the user wrote it
    origin: str
    is_variable: bool
    span: Choices | Range

    @property
    def landmarks(self) -> list[Json]:
        """Each value of a list, or the two ends of a range."""
        return self.span.values if isinstance(self.span, Choices) else [self.span.low, self.span.high]


Space: TypeAlias = list[Dimension]


def parse(mapping: Mapping[str, Json], *, origin_of: Callable[[str], str], variables: Set[str]) -> Space:
    """`variables` are the keys that the file refers to as `${key}`."""
    space: dict[str, Dimension] = {}
    problems = []
    for spelling, stated in _flattened(mapping):
        origin = origin_of(spelling)
        is_variable = spelling in variables and kind_of_key(spelling) == "unknown"
        try:
            dimension = _dimension(spelling, stated, origin=origin, is_variable=is_variable)
        except UserError as error:
            problems.append(str(error))
            continue
        if earlier := space.get(dimension.key):
            problems.append(f"{origin}: {earlier.spelling} and {spelling} are one setting. Sweep one of them.")
        space[dimension.key] = dimension
    raise_all(problems)
    return list(space.values())


def has_range(space: Space) -> bool:
    return any(isinstance(dimension.span, Range) for dimension in space)


def grid_size(space: Space) -> int:
    return math.prod(len(dimension.landmarks) for dimension in space)


def grid(space: Space) -> list[JsonObject]:
    """Every combination. The last key changes fastest."""
    keys = [dimension.key for dimension in space]
    combinations = itertools.product(*(dimension.landmarks for dimension in space))
    return [dict(zip(keys, combination, strict=True)) for combination in combinations]


def cross_section(space: Space) -> list[JsonObject]:
    """A few combinations, which together have each value of a list and both ends of each range."""
    combinations = []
    for place in range(max(len(dimension.landmarks) for dimension in space)):
        combinations.append({each.key: each.landmarks[place % len(each.landmarks)] for each in space})
    return combinations


def _flattened(mapping: Mapping[str, Json], prefix: str = "") -> Iterator[tuple[str, Json]]:
    """`config_overrides: {n_layer: [2, 4]}` is `config_overrides.n_layer: [2, 4]`."""
    for key, stated in mapping.items():
        is_nested = isinstance(stated, dict) and stated and stated.keys().isdisjoint(_RANGE_TYPES)
        if is_nested and stated.keys().isdisjoint(_FOREIGN_RANGE_KEYS):
            yield from _flattened(stated, prefix=f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", stated


def _dimension(spelling: str, stated: Json, *, origin: str, is_variable: bool) -> Dimension:
    def typed(value: Json) -> tuple[str, Json]:
        return (spelling, value) if is_variable else _as_setting(spelling, value, origin)

    label = f"{origin}: sweep's {spelling}"
    span: Choices | Range
    if isinstance(stated, list):
        if not stated:
            raise UserError(f"{label} has no values. {_FORMS}")
        keys, listed = zip(*map(typed, stated), strict=True)
        span = _choices(list(listed), label)
    elif isinstance(stated, dict):
        bounds = _bounds(stated, label)
        (key_at_min, _), (key_at_max, typed_max) = typed(bounds["min"]), typed(bounds["max"])
        keys = (key_at_min, key_at_max)
        if type(typed_max) not in (int, float):
            raise UserError(f"{label} takes no number, so it cannot have a range. List its values.")
        span = _range(bounds, is_integer=_takes_integers(key_at_max, bounds, typed_max), label=label)
    else:
        raise UserError(f"{label} is one value. {_FORMS} A setting that all trials share goes outside of sweep.")
    # An old key with a value that asks for nothing, such as warmup_ratio 0, does not show its new name.
    key = next((key for key in keys if key != spelling), spelling)
    return Dimension(key, spelling=spelling, origin=origin, is_variable=is_variable, span=span)


def _as_setting(spelling: str, value: Json, origin: str) -> tuple[str, Json]:
    """The key and the value that a run would have for them."""
    if is_sweep_key(spelling):
        raise UserError(f"{origin}: {spelling} cannot be swept. Put it beside sweep, and not within.")
    layer = Layer()
    layer.add(spelling, value, origin)
    raise_all(layer.problems)
    if layer.entries:
        key, typed = layer.entries[0].key, layer.entries[0].value
    elif layer.values:
        ((key, typed),) = layer.values.items()
    elif layer.notices():
        raise UserError(f"{origin}: {layer.notices()[0]} Take it out of sweep.")
    else:
        key, typed = spelling, None
    if key.partition(".")[0] in _SHARED_BY_ALL_TRIALS:
        raise UserError(f"{origin}: {spelling} cannot be swept. Put it beside sweep, and not within.")
    return key, typed


def _choices(listed: list[Json], label: str) -> Choices:
    for place, value in enumerate(listed):
        if value in listed[:place]:
            raise UserError(f"{label} has {value!r} twice. Keep one. To repeat a run, sweep seed.")
    return Choices(listed)


def _bounds(stated: JsonObject, label: str) -> JsonObject:
    """A range's keys, each in its type. A whole number stays one."""
    bounds = {}
    for name, value in stated.items():
        if name not in _RANGE_TYPES:
            raise UserError(f"{label}: unknown key {name!r}.{suggestion(str(name), _RANGE_TYPES)} {_FORMS}")
        number = overrides.literal(value) if isinstance(value, str) else value
        option = Option(name, group="sweep", type=_RANGE_TYPES[name], default=None, metadata={})
        try:
            bounds[name] = number if type(number) is int and name != "log" else values.convert(option, value)
        except ValueError as error:
            raise UserError(f"{label}: {name} {error}") from None
    if not {"min", "max"} <= bounds.keys():
        raise UserError(f"{label} needs both min and max. {_FORMS}")
    return bounds


def _takes_integers(key: str, bounds: JsonObject, typed_max: float) -> bool:
    """An option's type decides. An entry or a variable has none, so there the numbers as they are written do."""
    if key in all_options():
        return type(typed_max) is int or (key in _STEPS_OR_SHARE and typed_max > 1)
    are_whole = all(type(bounds.get(name, 1)) is int for name in ("min", "max", "step"))
    return are_whole and bounds["max"] > 1 and not key.endswith(".weight")


def _range(bounds: JsonObject, *, is_integer: bool, label: str) -> Range:
    low, high, step, log = bounds["min"], bounds["max"], bounds.get("step"), bounds.get("log", False)
    if low >= high:
        raise UserError(f"{label}: min must be below max, and they are {low:g} and {high:g}.")
    if log and low <= 0:
        raise UserError(f"{label}: with log, min must be above 0, not {low:g}.")
    if log and step is not None:
        raise UserError(f"{label} has both log and step. Keep one of them, or list the values.")
    if step is not None and not (step > 0 and math.isclose((high - low) / step, round((high - low) / step))):
        raise UserError(f"{label}: steps of {step:g} do not lead from {low:g} to {high:g}. Change step or max.")
    if not is_integer:
        return Range(float(low), float(high), log=log, step=step)
    if any(number != int(number) for number in (low, high, step or 1)):
        raise UserError(f"{label} takes whole numbers here, so min, max and step must be whole.")
    return Range(int(low), int(high), is_integer=True, log=log, step=int(step) if step else None)
