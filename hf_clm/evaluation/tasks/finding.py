"""From the entries of eval_tasks to lm_eval's tasks, with their data."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from huggingface_hub.errors import LocalEntryNotFoundError
from lm_eval.tasks import TaskManager
from lm_eval.tasks.manager import TaskDict

from hf_clm.config.files import YAML_SUFFIXES
from hf_clm.errors import UserError, suggestion
from hf_clm.system import internals
from hf_clm.system.types import Json, JsonObject

_LONGEST_CAUSE = 400  # characters


def load(entries: Sequence[str]) -> dict[str, TaskDict]:
    """Each task, group or tag that the entries name, with the tasks in it. No task is there twice."""
    manager = TaskManager(include_defaults=False)
    labels: dict[str, str] = {}  # by name, for errors
    paths = [path for entry in entries if (path := _as_path(entry))]
    for path in paths:
        labels |= _register_files(manager, path)
    for entry in entries:
        if _as_path(entry) is None:
            labels |= {name: name for name in _names_matching(manager, entry) if name not in labels}

    members = {member for name in labels for member in _members(manager, name, label=labels[name])}
    loaded: dict[str, TaskDict] = {}
    holder_of_task: dict[str, str] = {}
    for name, label in labels.items():
        if name in members:  # Its group scores it.
            continue
        if label != name:  # It is from a file of the user's.
            _check_keys(manager.task_index[name].cfg, label)
        with errors_named(f"cannot load {label}"):
            loaded[label] = manager.load([name])
        for task in loaded[label]["tasks"]:
            if holder_of_task.setdefault(task, label) != label:
                raise UserError(f"eval_tasks: {task} is in both {holder_of_task[task]} and {label}. Keep one of them.")
    return loaded


@contextmanager
def errors_named(problem: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A task's own code and templates run here.
        # YAML's errors name the line on a later line of theirs, and a KeyError says nothing but the key.
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_CAUSE, placeholder=" …").rstrip(".:")
        remedy = "Correct the task or its data, or remove it."
        if _is_for_lack_of_network(error):
            remedy = "Run `hf-clm check` once with the network, which caches its data, or remove it."
        raise UserError(f"eval_tasks: {problem}: {cause}. {remedy}") from error


def _is_for_lack_of_network(error: BaseException | None) -> bool:
    """`datasets` raises a FileNotFoundError in place of the hub's own."""
    while error is not None:
        if isinstance(error, ConnectionError | LocalEntryNotFoundError):
            return True
        error = error.__context__
    return False


def _check_keys(config: JsonObject, label: str) -> None:
    """Without these, lm_eval raises an error that names nothing."""
    if "group" in config or "class" in config:
        return
    if not config.get("dataset_path") and not config.get("custom_dataset"):
        raise UserError(f"eval_tasks: {label} names no data. Set its dataset_path, such as `json` for local files.")
    for key in ("doc_to_text", "doc_to_target"):
        if config.get(key) is None and not config.get("use_prompt"):
            raise UserError(f"eval_tasks: {label} has no {key}. Set it to a column's name or a template.")


def _as_path(entry: str) -> Path | None:
    """None for a name. A folder that only shares a task's name, as a run's may, holds no task file."""
    path = Path(entry).expanduser()
    if entry.lower().endswith(YAML_SUFFIXES) or "/" in entry or _task_files_in(path):
        return path
    return None


def _task_files_in(folder: Path) -> list[Path]:
    return sorted(file for suffix in YAML_SUFFIXES for file in folder.glob(f"*{suffix}"))


def _register_files(manager: TaskManager, path: Path) -> dict[str, str]:
    """Returns a label for each task and group that the file or the folder defines, by its name."""
    if not path.exists():
        raise UserError(f"eval_tasks: {path} does not exist. Give a task's name, a task file, or a folder of them.")
    labels = {}
    for file in _task_files_in(path) if path.is_dir() else [path]:
        with errors_named(f"cannot read {file}"):
            entry = internals.task_file_entry(file)
        if entry is None:  # It may be there for others to include.
            continue
        earlier = manager.task_index.setdefault(entry.name, entry)
        if earlier.yaml_path.resolve() != file.resolve():
            raise UserError(f"eval_tasks: {earlier.yaml_path} and {file} both define {entry.name}. Rename one.")
        labels[entry.name] = f"{entry.name} ({file})"
    if not labels:
        raise UserError(f"eval_tasks: {path} defines no task. A task file is YAML with the key `task` or `group`.")
    return labels


def _names_matching(manager: TaskManager, entry: str) -> list[str]:
    """As on lm_eval's command line, an entry may hold several names between commas, and each may be a pattern."""
    names = []
    for pattern in entry.replace(",", " ").split():
        if pattern in manager.task_index:
            names.append(pattern)
            continue
        built_in = _add_built_in_tasks(manager)
        matches = built_in.match_tasks([pattern])
        if not matches:
            hint = suggestion(pattern, built_in.all_tasks) or " `lm_eval ls tasks` lists its names."
            raise UserError(f"eval_tasks: {pattern!r} is neither a task of lm_eval's nor a task file.{hint}")
        names += matches
    if not names:
        raise UserError(f"eval_tasks: {entry!r} names no task. Give a task's name or a task file.")
    return names


def _members(manager: TaskManager, name: str, *, label: str, holders: tuple[str, ...] = ()) -> Iterator[str]:
    """The names of all that a group or a tag holds, at any depth. Each is registered on the way."""
    if name in holders:
        raise UserError(f"eval_tasks: the group {label} holds itself. Remove {name} from its tasks.")
    entry = manager.task_index[name]
    if entry.yaml_path is None:  # a tag
        yield from entry.tags
        return
    for member in _names_in(entry.cfg.get("task") if "group" in entry.cfg else []):
        if member not in manager.task_index:
            _register_neighbours(manager, entry.yaml_path.parent)
        if member not in manager.task_index:
            _add_built_in_tasks(manager)
        if member not in manager.task_index:
            raise UserError(
                f"eval_tasks: the group {label} holds {member!r}, which is neither a task of lm_eval's nor defined "
                "in that folder. Add its file to eval_tasks."
            )
        yield member
        yield from _members(manager, member, label=label, holders=(*holders, name))


def _names_in(members: Json) -> Iterator[str]:
    """A member is a name, a name with changes to that task, or a whole task or group that is defined in place."""
    for member in members if isinstance(members, list) else []:
        if isinstance(member, str):
            yield member
        elif isinstance(member, dict) and isinstance(member.get("task"), list):
            yield from _names_in(member["task"])
        elif isinstance(member, dict) and member.keys().isdisjoint({"dataset_path", "custom_dataset", "include"}):
            yield str(member.get("group") or member.get("task"))


def _register_neighbours(manager: TaskManager, folder: Path) -> None:
    """lm_eval's own search would go through all the folders below, and this may be the user's home."""
    for file in _task_files_in(folder):
        with suppress(Exception):  # Nobody has named this file, and it may be anything.
            if entry := internals.task_file_entry(file):
                manager.task_index.setdefault(entry.name, entry)


def _add_built_in_tasks(manager: TaskManager) -> TaskManager:
    """The user's own tasks keep their names."""
    built_in = _built_in_tasks()
    for name, entry in built_in.task_index.items():
        manager.task_index.setdefault(name, entry)
    return built_in


@cache
def _built_in_tasks() -> TaskManager:
    """lm_eval reads thousands of files for this, which takes seconds. A run with task files alone is spared that."""
    return TaskManager()
