"""Finding the files that stand where a run will write. Nothing here changes anything."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.data.sampling.workload import Workload
from hf_clm.errors import UserError
from hf_clm.system.run_files import NUMBERED, SCRATCH
from hf_clm.system.written import Written

# Loaders would take any of these for a file of the final model.
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_(config\.json|model\.safetensors)")
_SHOWN_OBSTACLES = 6


def files_under(folder: Path, name: str) -> list[str]:
    """The names of the files and links at `name` or below it."""
    path = folder / name
    if path.is_symlink() or path.is_file():
        return [name]
    below = [entry for entry in path.rglob("*") if entry.is_symlink() or not entry.is_dir()]
    return sorted(entry.relative_to(folder).as_posix() for entry in below)


def numbered_ahead(
    folder: Path, args: ClmTrainingArguments, recipe: Recipe, workload: Workload, *, first_step: int
) -> list[str]:
    """The checkpoints and exports that are there already, among those that the steps after `first_step` may write."""
    ranges = {}  # A checkpoint's number counts steps, and an export's counts epochs.
    if recipe.saves_automatically or args.save_strategy != "no":
        ranges["checkpoint"] = range(first_step + 1, workload.steps + 1)
    if args.export_epochs and (order := workload.order):
        ranges["epoch"] = range(int(order.epochs_after(first_step)) + 1, int(order.epochs_after(workload.steps)) + 1)
    ahead = []
    for entry in _entries(folder):
        match = NUMBERED.fullmatch(entry)
        if match is None:
            continue
        kind, number = match.groups()
        if int(number) in ranges.get(kind, ()):
            ahead.append(entry)
    return ahead


def weights_in(folder: Path) -> list[str]:
    return [entry for entry in _entries(folder) if _WEIGHTS.fullmatch(entry)]


def foreign_scratch(written: Written) -> list[str]:
    """The entries that have the name of a scratch folder, though no run has opened them."""
    return [entry for entry in _entries(written.folder) if SCRATCH.fullmatch(entry) and entry not in written.scratch]


def _entries(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def obstacles(written: Written, inputs: Mapping[str, str], names: Iterable[str]) -> list[str]:
    """In words, what may not be replaced at these names. `inputs` has the key that reads each of the run's inputs."""
    found = []
    for name in names:
        found += _obstacles_at(written, inputs, name)
    return list(dict.fromkeys(found))


def _obstacles_at(written: Written, inputs: Mapping[str, str], name: str) -> list[str]:
    path = written.folder / name
    for parent in Path(name).parents[:-1]:  # The last parent is the run folder itself.
        subfolder = written.folder / parent
        if subfolder.is_symlink() or subfolder.is_file():
            return [f"{subfolder}, which hf-clm did not write"]
    if not os.path.lexists(path):
        return []

    files = files_under(written.folder, name)
    for file in files:
        if file in inputs:
            return [f"{path}, which it reads as {inputs[file]}"]
    if not files and not path.suffix:  # An empty folder lies where a folder will go.
        return []
    is_a_file = files == [name]
    was_written_as_a_file = name in written.checksums
    if not written.knows(name) or is_a_file != was_written_as_a_file:
        return [f"{path}, which hf-clm did not write"]
    # Others' files may lie among ours in a folder, and stay there.
    changed = [file for file in files if file in written.checksums and not written.owns(file)]
    return [f"{written.folder / file}, which has been changed since hf-clm wrote it" for file in changed]


def refusal(found: list[str], verb: str = "overwrite") -> UserError:
    """The error for these obstacles."""
    if len(found) == 1:
        return UserError(f"this run would {verb} {found[0]}. Choose another output_dir, or move that away.")
    shown = found[:_SHOWN_OBSTACLES]
    if len(found) > len(shown):
        shown.append(f"and {len(found) - len(shown)} more")
    lines = "".join(f"  {line}\n" for line in shown)
    return UserError(f"this run would {verb}:\n{lines}Choose another output_dir, or move them away.")
