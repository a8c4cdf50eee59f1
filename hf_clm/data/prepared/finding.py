"""From an entry of train_file or validation_file to the prepared sources that it stands for."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from hf_clm.data.prepared import layout
from hf_clm.data.prepared.folder import CorpusFolder
from hf_clm.data.prepared.manifest import Role
from hf_clm.data.prepared.opening import Part, PreparedCorpus
from hf_clm.data.prepared.source import PreparedSource
from hf_clm.data.reading.corpus_files import MARKERS
from hf_clm.data.reading.files import NOT_DATA
from hf_clm.data.reading.formats import format_by_name
from hf_clm.data.reading.rows import Reading
from hf_clm.data.reading.sources import Source
from hf_clm.data.reading.wanted import Wanted
from hf_clm.errors import UserError, suggestion
from hf_clm.system import console, urls
from hf_clm.system.urls import DataPath


def find(wanted: Wanted) -> list[Source]:
    locations = [location for pattern in wanted.entry.paths for location in _matches(pattern)]
    found = {location: _parts_at(location, wanted) for location in locations}
    others = [location for location, parts in found.items() if not parts]
    if len(others) == len(found):
        return []
    if others:
        prepared = next(location for location, parts in found.items() if parts)
        raise UserError(
            f"{prepared} is a prepared corpus and {others[0]} is not, so they cannot be read as one. "
            'Give each an entry of its own, as in [{"path": …}, {"path": …}].'
        )
    if len(locations) == 1 and len(found[locations[0]]) > 1:
        sources = _sources_of_mixture(found[locations[0]], wanted)
    else:
        sources = [_source(_joinable([found[location] for location in locations]), wanted.entry.name, wanted.label)]
        sources[0].weight = wanted.entry.weight
        if len(locations) == 1 and _is_corpus(urls.data_path(locations[0])):
            _take_over_from_corpus(sources[0], wanted)
    for location in locations:
        sources[0].left_out |= dict.fromkeys(_rows_lying_in(location), "not a part of the prepared corpus")
    return list(sources)


def _rows_lying_in(location: str) -> list[str]:
    """Files that a user has put into a local corpus's folder, and may expect to be read."""
    folder = urls.data_path(location)
    if not isinstance(folder, Path) or not _is_corpus(folder):
        return []
    files = [file for file in sorted(folder.glob("[!.]*")) if file.name not in (*MARKERS, layout.LEDGER)]
    return [str(file) for file in files if format_by_name(file) and not NOT_DATA.fullmatch(file.name)]


def _matches(pattern: str) -> list[str]:
    """A glob stands for prepared corpora only if it matches no other data. Otherwise it is left to stand for rows."""
    if not glob.has_magic(pattern) or "**" in pattern or os.path.exists(os.path.expanduser(pattern)):
        return [pattern]
    corpora, others = [], []
    for match in urls.matches(urls.data_path(pattern)):
        if not match.is_dir():
            if not pattern.endswith("/") and not NOT_DATA.fullmatch(match.name):
                others.append(match)
        elif _is_corpus(match):
            corpora.append(match)
        else:
            others.append(match)
    if corpora and others:
        console.warn(
            f"{pattern} leaves out the prepared corpus {corpora[0]}, since it also matches {others[0]}. "
            "To train on corpora, give a glob that matches nothing else."
        )
    return [str(corpus) for corpus in corpora] if corpora and not others else [pattern]


def _is_corpus(path: DataPath) -> bool:
    if isinstance(path, Path):
        return any(os.path.exists(path / marker) for marker in MARKERS)
    return not glob.has_magic(str(path)) and not path.is_file() and any((path / name).is_file() for name in MARKERS)


def _parts_at(location: str, wanted: Wanted) -> list[Part]:
    """Empty if there is no prepared corpus."""
    path = urls.data_path(location)
    if isinstance(path, Path) and os.path.islink(path):
        path = path.resolve()
    if path.parent.name == layout.SOURCES and _is_corpus(path.parent.parent):
        corpus = _corpus(str(path.parent.parent), wanted)
        if path.name not in corpus.sources:
            hint = suggestion(path.name, corpus.sources)
            raise UserError(f"the prepared corpus {corpus.folder.label} has no source {path.name}.{hint}")
        return [corpus.sources[path.name]]
    if not _is_corpus(path):
        return []
    corpus = _corpus(location, wanted)
    training, evaluation = _with_role(corpus, "train"), _with_role(corpus, "evaluation")
    if not wanted.is_for_training:
        of_that_name = [part for part in evaluation if part.stored["name"] == wanted.entry.name]
        return of_that_name or evaluation or training
    if not training:
        chosen = corpus.folder.label_of(f"{layout.SOURCES}/{evaluation[0].stored['folder']}")
        raise UserError(f"{location} holds only evaluation data. To train on that, give {chosen}.")
    return training


def _corpus(location: str, wanted: Wanted) -> PreparedCorpus:
    """It is opened once, since a mixture may name thousands of its sources."""
    corpus = wanted.opened.get(location)
    if not isinstance(corpus, PreparedCorpus):
        corpus = wanted.opened[location] = PreparedCorpus(CorpusFolder(location))
    return corpus


def _with_role(corpus: PreparedCorpus, role: Role) -> list[Part]:
    return [part for part in corpus.sources.values() if part.stored["role"] == role]


def _is_alone(wanted: Wanted) -> bool:
    """Whether the entry is all of train_file."""
    value = wanted.options.train_file
    return not wanted.entry.name or not isinstance(value, list) or len(value) == 1


def _take_over_from_corpus(source: PreparedSource, wanted: Wanted) -> None:
    """A corpus of one source gives what its own settings gave, as far as the entry leaves that open."""
    part = source.parts[0]
    if wanted.is_for_training or part.stored["role"] == "evaluation":
        source.name = source.name or part.stored["name"]
    if wanted.is_for_training and _is_alone(wanted):
        source.weight = source.weight or part.stored["weight"]
        source.own_evaluation = _own_evaluation(part.corpus)


def _own_evaluation(corpus: PreparedCorpus) -> list[Source]:
    """What came from validation_file is used only if that option is given again."""
    parts = [part for part in _with_role(corpus, "evaluation") if not part.facts["settings"].get("validation_file")]
    return [_source([part], part.stored["name"], part.label) for part in parts]


def _sources_of_mixture(parts: list[Part], wanted: Wanted) -> list[PreparedSource]:
    entry = wanted.entry
    if not wanted.is_for_training:
        names = [part.stored["name" if part.stored["role"] == "evaluation" else "folder"] for part in parts]
        names = [f"{entry.name}-{name}" if entry.name else name for name in names]
        return [_source([part], name, part.label) for part, name in zip(parts, names, strict=True)]

    is_alone = _is_alone(wanted)
    weights = [part.stored["weight"] for part in parts]
    if entry.weight is not None:
        sizes = [weight or part.stored["counts"]["tokens"] for part, weight in zip(parts, weights, strict=True)]
        weights = [entry.weight * size / sum(sizes) for size in sizes]
    elif weights[0] is not None and not is_alone:
        raise UserError(
            f"train_file: {wanted.label} is a mixture with weights, so it needs a weight as a whole. "
            "Give each entry one."
        )
    sources = []
    for part, weight in zip(parts, weights, strict=True):
        name = part.stored["name"] if is_alone else f"{entry.name}-{part.stored['name']}"
        sources.append(_source([part], name, part.label))
        sources[-1].weight = weight
    if is_alone:
        sources[0].own_evaluation = _own_evaluation(parts[0].corpus)
    return sources


def _joinable(found: Sequence[list[Part]]) -> list[Part]:
    first = found[0][0]
    for parts in found:
        part = parts[0]
        if len(parts) > 1:
            raise UserError(
                f"{part.corpus.folder.label} holds several sources, so it cannot be read as one with others. "
                f"Give it an entry of its own, or choose one of them, such as {part.label}."
            )
        if part.facts["kind"] != first.facts["kind"]:
            raise UserError(
                f"{first.label} holds {first.facts['kind']} and {part.label} holds {part.facts['kind']}, so they "
                'cannot be read as one. Give each an entry of its own, as in [{"path": …}, {"path": …}].'
            )
    return [parts[0] for parts in found]


def _source(parts: list[Part], name: str, label: str) -> PreparedSource:
    facts = parts[0].facts
    return PreparedSource(
        name=name,
        label=label,
        inputs=[],
        reading=Reading(kind=facts["kind"]),
        left_out={path: reason for part in parts for path, reason in part.stored["left_out"].items()},
        notes=list(dict.fromkeys(note for part in parts for note in part.stored["notes"])),
        is_new_shape=facts["is_new_shape"],
        parts=parts,
    )
