"""The settings in which runs differ, and their values in few words."""

import json
import re
from collections.abc import Sequence

from hf_clm.report.records import Run
from hf_clm.system.types import Json, JsonObject

# These say where a run is or how it was started, and not what it does.
_NOT_COMPARED = ("output_dir", "run_name", "overwrite_output_dir", "max_minutes")
# The starts of the keys that say what a run logs, scores and saves, and when.
_BOOKKEEPING = (
    *("logging_", "log_", "report_to", "project", "disable_tqdm", "profile_steps", "sample_", "cache_dir"),
    *("save_", "export_", "hub_", "push_to_hub", "eval_on_start", "eval_steps", "eval_strategy", "eval_delay"),
    *("eval_tasks", "metric_for_best_model", "greater_is_better"),
)


def settings_that_differ(runs: Sequence[Run], swept_keys: Sequence[str]) -> list[JsonObject]:
    """For each run, its value of each key that is swept or differs. The swept keys come first, and bookkeeping last.

    A key that no run was given differs only by following from others, or between releases, and is left out.
    """
    by_run = [{key: _value_at({**run.settings, **run.swept}, key) for key in swept_keys} for run in runs]
    begun = [run for run in runs if run.settings or run.identity]
    given = {key for run in begun for key in run.given_keys if key not in _NOT_COMPARED}
    keys = dict.fromkeys(key for run in begun for key in run.settings if key in given)
    for key in sorted(keys, key=lambda key: (key != "branch_from", is_bookkeeping(key))):
        for path in _differing_paths(key, [run.settings.get(key) for run in begun]):
            if not _is_shown_by_swept_keys(path, swept_keys, begun):
                for run, settings in zip(runs, by_run, strict=True):
                    settings[path] = _value_at(run.settings, path)
    return by_run


def is_bookkeeping(key: str) -> bool:
    return key.startswith(_BOOKKEEPING)


def _is_shown_by_swept_keys(path: str, swept_keys: Sequence[str], runs: Sequence[Run]) -> bool:
    if any(path == key or path.startswith(f"{key}.") for key in swept_keys):
        return True
    # The trials' train_file differs, for example, but train_file.code.weight says how.
    return all(any(key.startswith(f"{path}.") for key in run.swept) for run in runs)


def was_chosen(run: Run, path: str) -> bool:
    """Whether the user or a sweep set it, and not a default."""
    return path in run.swept or path.partition(".")[0] in run.given_keys


def _differing_paths(path: str, values: list[Json]) -> list[str]:
    """Of a mapping, only the entries that differ, as in `lr_scheduler_kwargs.num_decay_steps`."""
    if all(value == values[0] for value in values):
        return []
    if not all(value is None or isinstance(value, dict) for value in values):
        return [path]
    mappings = [value or {} for value in values]
    names = dict.fromkeys(name for mapping in mappings for name in mapping)
    if any("." in name for name in names):
        return [path]
    paths = []
    for name in names:
        paths += _differing_paths(f"{path}.{name}", [mapping.get(name) for mapping in mappings])
    return paths


def _value_at(settings: JsonObject, path: str) -> Json:
    if path in settings:
        return settings[path]
    value: Json = settings
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def as_text(value: Json) -> str:
    """In full."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def in_brief(value: Json) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e9 else f"{value:.4g}"
    if _is_mixture(value):
        return " + ".join(_source_in_brief(source) for source in value)
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return as_text(value)


def _is_mixture(value: Json) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(source, dict) and source.keys() <= {"path", "name", "weight"} for source in value)


def _source_in_brief(source: JsonObject) -> str:
    name = in_brief(source.get("name") or source.get("path"))
    return name if source.get("weight") is None else f"{in_brief(source['weight'])} {name}"


def natural_order(name: str) -> list[str]:
    """trial-2 comes before trial-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def labels(values: Sequence[Json]) -> list[str]:
    """Each value in brief, or all in full where that would make different values look alike."""
    brief = [in_brief(value) for value in values]
    first_with_label: dict[str, Json] = {}
    for label, value in zip(brief, values, strict=True):
        if first_with_label.setdefault(label, value) != value:
            return ["–" if value is None else as_text(value) for value in values]
    return brief
