"""The options that made a prepared corpus's tokens. A run may repeat them or leave them out, but not change them."""

from collections.abc import Iterator
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from hf_clm.config import sources as path_settings
from hf_clm.config.row_shapes import INSTRUCTION, PROMPT
from hf_clm.config.settings import Settings
from hf_clm.data.preparation.targets import TargetSettings
from hf_clm.data.prepared import layout
from hf_clm.data.prepared.opening import Part
from hf_clm.data.prepared.source import PreparedSource, prepared_among
from hf_clm.data.reading.rows import CHAT_KINDS, TEXT
from hf_clm.data.reading.sources import Source, Sources
from hf_clm.errors import UserError, raise_all
from hf_clm.system import console, disk
from hf_clm.system.types import Json, JsonObject

# These say where in the files the rows are, so they may be meant for a run's other sources.
_READING_KEYS = ("text_column", "text_split", "columns", "dataset_train_split", "dataset_test_split")
_RECORDED_KEYS = (*_READING_KEYS, "prompt_format", "train_tokenizer_vocab_size", "add_tokens")
_FORMAT_KEYS = ("prompt_format", "chat_template_kwargs", "columns")


def given_in(settings: Settings) -> JsonObject:
    given = {key: settings.in_effect[key] for key in _RECORDED_KEYS if key in settings.in_effect}
    if settings.get("validation_file"):
        given["validation_file"] = True
    return given


def applied_to(
    source: Source, settings: Settings, tokenizer: PreTrainedTokenizerBase | None, *, holds_chats: bool
) -> JsonObject:
    """Only the options that can change the tokens of this kind of row."""
    reading = source.reading
    targets = TargetSettings.of(settings)
    options: JsonObject = {"text_column": reading.text_column or reading.kind, "columns": dict(reading.columns)}
    if reading.kind == TEXT and any(item.names.is_plain_text for item in source.inputs):
        options["text_split"] = reading.text_split
    if reading.kind in (PROMPT, INSTRUCTION):
        options["prompt_format"] = reading.prompt_format
    if reading.kind in CHAT_KINDS:
        options["assistant_only_loss"] = targets.answers_only(reading.kind)
        options["completion_only_loss"] = targets.completions_only(reading.kind)
        options["recipe"] = "trl" if targets.like_trl else None
    if holds_chats:
        assert tokenizer is not None
        options["chat_template"] = disk.digest_of(tokenizer.chat_template)
        options["bos_token"] = tokenizer.bos_token if "bos_token" in str(tokenizer.chat_template) else None
        options["chat_template_kwargs"] = settings.get("chat_template_kwargs") or {}
    return options


def check(settings: Settings, sources: Sources, *, may_evaluate: bool) -> None:
    prepared = prepared_among(sources)
    if not prepared:
        return
    has_rows = any(source.inputs for source in sources.train + sources.evaluation)
    problems: dict[str, str] = {}  # Only the first for each key, since a mixture may have thousands of sources.
    parts = [part for source in prepared for part in source.parts]
    for part in parts:
        for key, value, made_with in _differences(settings, part, has_rows=has_rows):
            problems.setdefault(key, _refusal(key, value, made_with, part))
    raise_all(list(problems.values()))
    _check_columns_of_entries(settings, sources)
    _check_run_folder(settings, parts)
    if not has_rows:
        _note_keys_without_effect(settings, parts)
    if may_evaluate:
        _note_unused_evaluation(sources, parts)


def trained_format(sources: Sources) -> JsonObject:
    """The options by which the prepared training rows prompted the model, which the run need not repeat."""
    found: JsonObject = {}
    for source in sources.train:
        if isinstance(source, PreparedSource) and source.reading.kind in CHAT_KINDS:
            made_with = source.facts["options"] | source.facts["settings"]
            found = {key: made_with[key] for key in _FORMAT_KEYS if made_with.get(key)} | found
    return found


def _differences(settings: Settings, part: Part, *, has_rows: bool) -> Iterator[tuple[str, Json, Json]]:
    """Each given key that would have made other tokens, with its value now and then."""
    given = settings.in_effect
    applied, recorded = part.facts["options"], part.facts["settings"]
    keys = ["prompt_format", "chat_template_kwargs"] + ([] if has_rows else list(_READING_KEYS))
    for key in keys:
        could_act = key in applied or key in recorded
        if key in given and could_act and given[key] not in (applied.get(key), recorded.get(key)):
            yield key, given[key], recorded.get(key, applied.get(key))

    if given.get("skip_bad_rows") is False and part.stored["tally"]["first_bad"]:
        yield "skip_bad_rows", False, True
    if part.facts["kind"] in CHAT_KINDS:
        yield from _differences_in_targets(settings, part)


def _differences_in_targets(settings: Settings, part: Part) -> Iterator[tuple[str, Json, Json]]:
    applied, kind = part.facts["options"], part.facts["kind"]
    targets = TargetSettings.of(settings)
    if "recipe" in settings.in_effect and targets.like_trl != (applied["recipe"] == "trl"):
        yield "recipe", settings.get("recipe"), applied["recipe"]

    answers_only = applied["assistant_only_loss"]
    if targets.answers_only(kind) != answers_only:
        if targets.assistant_only is not None:
            yield "assistant_only_loss", targets.assistant_only, answers_only
        elif targets.completion_only is not None and kind == INSTRUCTION:
            yield "completion_only_loss", targets.completion_only, answers_only
    if targets.completion_only is not None and targets.completions_only(kind) != applied["completion_only_loss"]:
        yield "completion_only_loss", targets.completion_only, applied["completion_only_loss"]


def _refusal(key: str, value: Json, made_with: Json, part: Part) -> str:
    then = "without it" if made_with in (None, {}) else f"with {disk.to_json(made_with)}"
    return (
        f"{key} is {disk.to_json(value)}, but {part.label} was prepared {then}, and its tokens cannot change. "
        f"Remove {key}, or prepare another corpus with it."
    )


def _check_columns_of_entries(settings: Settings, sources: Sources) -> None:
    if not settings.get("train_file"):
        return
    columns = {entry.name: entry.columns for entry in path_settings.train_sources(settings.get("train_file"))}
    for source in sources.train:
        if isinstance(source, PreparedSource) and (given := columns.get(source.name)):
            made_with = source.facts["options"]["columns"]
            if given not in (made_with, source.facts["settings"].get("columns")):
                raise UserError(_refusal("columns", given, made_with, source.parts[0]))


def _check_run_folder(settings: Settings, parts: list[Part]) -> None:
    if not settings.get("output_dir"):
        return
    run_folder = Path(settings.get("output_dir")).expanduser().resolve()
    for folder in dict.fromkeys(part.corpus.folder for part in parts):
        if isinstance(folder.path, Path):
            top = folder.path.resolve()
            if run_folder == top or any(run_folder.is_relative_to(top / name) for name in layout.NAMES):
                raise UserError(f"output_dir would write into the prepared corpus {folder.label}. Choose another.")


def _note_keys_without_effect(settings: Settings, parts: list[Part]) -> None:
    if settings.get("overwrite_cache"):
        console.note("overwrite_cache has no effect: a prepared corpus is never tokenized again.")
    if settings.get("prompt_format") and all("prompt_format" not in part.facts["options"] for part in parts):
        console.note("prompt_format has no effect: no prepared row has an instruction or a prompt.")


def _note_unused_evaluation(sources: Sources, parts: list[Part]) -> None:
    used = {(part.corpus.folder.path, part.stored["folder"]) for part in parts}
    training = [source for source in sources.train if isinstance(source, PreparedSource)]
    for corpus in dict.fromkeys(part.corpus for source in training for part in source.parts):
        evaluation = [name for name, part in corpus.sources.items() if part.stored["role"] == "evaluation"]
        if evaluation and used.isdisjoint((corpus.folder.path, name) for name in evaluation):
            label = corpus.folder.label
            console.note(f"the evaluation data in {label} is not used. To use it, set validation_file to that folder.")
