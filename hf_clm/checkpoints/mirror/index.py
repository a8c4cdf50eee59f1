"""The file that says what a mirror holds. It changes in one write, and only what it lists counts as whole.

A run's files fall into parts: each checkpoint, each export, the final model, and the records.
"""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hf_clm.checkpoints.catalog import Checkpoint
from hf_clm.checkpoints.mirror.storage import SCRATCH, Storage
from hf_clm.errors import UserError, first_line
from hf_clm.system import disk
from hf_clm.system.run_files import CHECKPOINT, FINAL, MANIFEST, NUMBERED, belongs_to_final_model
from hf_clm.system.types import JsonObject

FILE = "_hf-clm-mirror.json"
FORMAT_VERSION = 1
RECORDS_PART = "records"
_FACTS = {"step": int, "sequence": int, "best_step": int, "kind": str, "resumable": bool, "branch_point": bool}


class Content(NamedTuple):
    size: int
    xxh3: str


DAMAGED = Content(size=-1, xxh3="")


@dataclass
class Index:
    """Its fields are a stored format."""

    writer: str = ""  # Each start of a run has a name of its own.
    record: JsonObject = field(default_factory=dict)  # run.json
    files: dict[str, Content] = field(default_factory=dict)
    facts: dict[str, JsonObject] = field(default_factory=dict)  # from the manifest of each part that has one
    # A file that replaces another lies in scratch at first, so that the earlier one stays until the index has changed.
    incoming: list[str] = field(default_factory=list)
    # The run's other keys: those that it is about to write, and those that it has yet to remove.
    loose: dict[str, Content] = field(default_factory=dict)

    @property
    def run_id(self) -> str | None:
        return self.record.get("tracker_id")

    @property
    def holds_work(self) -> bool:
        """As in a run folder, a run that has saved nothing of its own gives way to another."""
        return any(not facts.get("branch_point") for facts in self.facts.values())

    def key_of(self, name: str) -> str:
        return incoming_key(self.files[name]) if name in self.incoming else name

    def files_of(self, part: str) -> dict[str, Content]:
        return {name: content for name, content in self.files.items() if part_of(name) == part}

    def checkpoints(self) -> list[Checkpoint]:
        return checkpoints_among(self.facts)

    def current_checkpoints(self) -> list[Checkpoint]:
        return [each for each in self.checkpoints() if each.sequence not in self.record.get("abandoned", [])]


def part_of(name: str) -> str:
    top = name.partition("/")[0]
    if NUMBERED.fullmatch(top):
        return top
    return FINAL if belongs_to_final_model(top) else RECORDS_PART


def prefix_of(part: str) -> str:
    return f"{part}/" if NUMBERED.fullmatch(part) else ""


def incoming_key(content: Content) -> str:
    return f"{SCRATCH}/{content.xxh3}"


def facts_in(manifest: JsonObject) -> JsonObject:
    facts = {key: manifest[key] for key in _FACTS if key in manifest}
    if "identity" in manifest:
        facts["learning_rate"] = manifest["identity"].get("learning_rate")
    return facts


def checkpoints_among(facts: dict[str, JsonObject]) -> list[Checkpoint]:
    """Newest first. Their paths are only names."""
    found = [Checkpoint(Path(part), facts[part]) for part in facts if CHECKPOINT.fullmatch(part)]
    return sorted(found, key=lambda checkpoint: (checkpoint.sequence, checkpoint.step), reverse=True)


def in_order_of_arrival(names: Iterable[str]) -> list[str]:
    """Loaders start from a config, and we from a manifest. These come last, for those who read a mirror directly."""
    last = ("config.json", "adapter_config.json", MANIFEST, "run.json")
    return sorted(names, key=lambda name: (last.index(Path(name).name) if Path(name).name in last else -1, name))


def is_inner_name(name: str) -> bool:
    """Whether it leads to a place inside the folder that it is joined to."""
    return name.isprintable() and "\\" not in name and all(part not in ("", ".", "..") for part in name.split("/"))


def read(storage: Storage) -> Index | None:
    """None if the mirror has none."""
    content = storage.read_bytes(FILE)
    if content is None:
        return None
    try:
        stored = dict(json.loads(content))
        version = stored.pop("format_version")
        if version <= FORMAT_VERSION:
            return _checked(stored)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{storage.at(FILE)} is not a whole index of a mirror ({first_line(error)}). "
            "Restore it from a copy, or choose another mirror_to."
        ) from None
    raise UserError(f"{storage} was written by a newer hf-clm (format {version}). Upgrade hf-clm.")


def write(storage: Storage, index: Index) -> None:
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(index)}
    storage.write_bytes(FILE, (disk.to_json(stored) + "\n").encode())


def _checked(stored: JsonObject) -> Index:
    index = Index(
        writer=str(stored["writer"]),
        record=dict(stored["record"]),
        files={name: Content(*content) for name, content in stored["files"].items()},
        facts={part: dict(facts) for part, facts in stored["facts"].items()},
        incoming=list(stored["incoming"]),
        loose={name: Content(*content) for name, content in stored["loose"].items()},
    )
    for name, content in (*index.files.items(), *index.loose.items()):
        # The names that begin with an underscore are the run folder's own bookkeeping.
        if not is_inner_name(name) or name.startswith("_") or NUMBERED.fullmatch(name):
            raise ValueError(f"{name!r} is no name of a run's file")
        if not isinstance(content.size, int) or not (content.xxh3.isalnum() or content == DAMAGED):
            raise ValueError(f"the entry of {name!r} is damaged")
    for part, facts in index.facts.items():
        has_right_types = all(isinstance(facts[key], kind) for key, kind in _FACTS.items() if key in facts)
        manifest = prefix_of(part) + MANIFEST
        if not has_right_types or "step" not in facts or manifest not in index.files or part_of(manifest) != part:
            raise ValueError(f"the entry of {part!r} is damaged")
    if not index.files.keys() >= set(index.incoming):
        raise ValueError("it lacks an incoming file")
    if index.facts and not isinstance(index.record.get("identity"), dict):
        raise ValueError("it lacks the run's identity")
    return index
