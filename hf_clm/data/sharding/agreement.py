"""Refusing a folder that holds other things, and a worker that was given other settings or files than the first."""

import re
from collections.abc import Iterator, Sequence

from hf_clm.data.prepared import finishing, layout, progress
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.units import whole_units
from hf_clm.data.sharding.notes import read_notes
from hf_clm.data.sharding.plan import Plan, PlannedInput, PlannedSource
from hf_clm.errors import UserError
from hf_clm.system import console, disk

_STAGED_FILE = re.compile("[0-9a-f]{32}")  # A worker may be storing the plan, or have been killed at that.


def check_may_begin(plan: Plan, folder: CorpusFolder) -> None:
    """For a folder that has no plan."""
    if finishing.is_finished(folder):  # It has lost its plan, and its units tell whether this is that one.
        read_notes(folder, min(whole_units(folder), default=0), plan.digest)
    else:
        _check_names_are_free(folder)


def _check_names_are_free(folder: CorpusFolder) -> None:
    """Other files may lie in the folder, as long as the corpus would neither replace nor remove one."""
    for name in (*layout.NAMES, progress.FOLDER):
        files = folder.names_under(name)
        is_taken = bool(files) or folder.exists(name)
        if name == layout.PARTIAL:
            files = [file for file in files if not _STAGED_FILE.fullmatch(file)]
            is_taken = bool(files)
        taken = f"{name}/{files[0]}" if files else name
        # Another worker may have begun since this one looked for the plan.
        if is_taken and not progress.is_begun(folder):
            raise UserError(
                f"--to: {folder.label_of(taken)} is in the way, since a corpus keeps its own files under that name. "
                "Move it, or choose another folder."
            )


def check_same(plan: Plan, own_sources: Sequence[PlannedSource], folder: CorpusFolder) -> None:
    for difference in _differences(plan.sources, own_sources):
        raise refusal(folder, difference)


def refusal(folder: CorpusFolder, difference: str) -> UserError:
    return UserError(
        f"{folder.label} was begun with other settings or files: {difference}. Give every worker the same. "
        f"For another corpus choose another folder, or first delete {what_to_delete(folder)}."
    )


def what_to_delete(folder: CorpusFolder) -> str:
    """To begin again. The folder may also hold the user's files, even the sources."""
    present = {layout.PLAN, *(path.name for path in folder.path.iterdir())}
    own = present.intersection((layout.PLAN, *layout.NAMES, progress.FOLDER))
    return folder.label if own == present else f"only these in {folder.label}: {', '.join(sorted(own))}"


def _differences(planned: Sequence[PlannedSource], own: Sequence[PlannedSource]) -> Iterator[str]:
    for role, noun in (("train", "training source"), ("evaluation", "evaluation set")):
        there, here = (sum(source.role == role for source in sources) for sources in (planned, own))
        if there != here:
            yield f"it has {console.plural(there, noun)}, and this command has {here}"
    for there_source, here_source in zip(planned, own, strict=True):
        yield from _differences_in_files(there_source.inputs, here_source.inputs)
        yield from _differences_in_settings(there_source, here_source)


def _differences_in_files(planned: Sequence[PlannedInput], own: Sequence[PlannedInput]) -> Iterator[str]:
    planned_keys = {item.key for item in planned}
    own_keys = {item.key for item in own}
    for item in own:
        if item.key not in planned_keys:
            is_file = item.names.is_file
            yield f"{item.names.label} is not among its files" if is_file else f"{item.names.label} had other rows"
    for item in planned:
        if item.key not in own_keys:
            yield f"it has {item.names.label}, which this command lacks"
    if [item.key for item in planned] != [item.key for item in own]:
        yield "its files came in another order"
    for there, here in zip(planned, own, strict=True):
        if there.size != here.size:
            unit = "bytes" if here.names.is_file else "rows"
            yield f"{here.names.label} had {there.size:,} {unit}, and has {here.size:,} now"
        if there.version and here.version and there.version != here.version:
            yield f"{here.names.label} has changed"


def _differences_in_settings(planned: PlannedSource, own: PlannedSource) -> Iterator[str]:
    there = {**planned.facts["settings"], **planned.facts["options"], "weight": planned.weight}
    here = {**own.facts["settings"], **own.facts["options"], "weight": own.weight}
    # A source without a name of its own is named by its path.
    if not planned.label.startswith(planned.name) and not own.label.startswith(own.name):
        there["name"], here["name"] = planned.name, own.name
    for key in sorted(there.keys() | here.keys()):
        if there.get(key) == here.get(key):
            continue
        if key == "chat_template":  # Only its digest is known.
            yield "it has another chat template"
        yield f"{key} was {disk.to_json(there.get(key))} for {planned.label}, and is {disk.to_json(here.get(key))} now"
    if planned.facts["kind"] != own.facts["kind"]:
        yield f"the rows of {planned.label} held {planned.facts['kind']}, and hold {own.facts['kind']} now"
    if planned.facts != own.facts:
        yield "it has another tokenizer" if own.facts["tokenizer"] else "it has another tokenizer or vocabulary"
