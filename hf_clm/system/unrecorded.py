"""Recognising a run's files in a folder from a release that kept no record of them.

A name is never enough. A model proves itself by its manifest, and the other files need both the content that hf-clm
gives them and a sign that a run was there.
"""

import json
import re
from pathlib import Path

from hf_clm.system.run_files import (
    FINAL,
    LOGS,
    MANIFEST,
    MODEL_CARD,
    NUMBERED,
    SCRATCH,
    STAGING_PREFIX,
    STEP_KEY,
    TRAINER_STATE,
)
from hf_clm.system.types import JsonObject
from hf_clm.system.written import Written, checksum

# The keys that each of these files always has.
_REQUIRED_KEYS = {
    "run.json": {"format_version", "identity"},
    "passes.json": {"format_version", "settings", "size"},
    "args.json": {"_format_version", "_defaults"},
    "ledger.json": {"format_version", "train", "eval"},
    "trainer_state.json": {"global_step", "stateful_callbacks"},
    "train_results.json": {"train_loss", "train_runtime"},
    "eval_results.json": {"eval_loss", "eval_tokens"},
}
_REPORT_MARK = (
    b"""<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_REPORT_MARK_WITHIN = 1000  # bytes from the start of the page
# The first mark is in the card of an export, and the second in the one from ClmTrainer.create_model_card.
_CARD_MARKS = (b"trained with hf-clm", b"- generated_from_trainer")
_PEFT_CARD_MARK = b"library_name: peft"
_CHECKPOINT_FILE = re.compile(
    r"manifest\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|generation_)?config\.json"
    r"|tokenizer(_config)?\.json|chat_template\.jinja|trainer_state\.json|(optimizer|scheduler|scaler)\.(pt|bin)"
    r"|rng_state(_\d+)?\.pth|latest|zero_to_fp32\.py|global_step\d+/.*\.pt|pytorch_model_fsdp\.bin"
)
_HEAD_BYTES = 2**16
_LARGEST_JSON_BYTES = 2**28


def recognise(folder: Path) -> Written:
    """The files in `folder` that can be shown to be a run's."""
    written = Written(folder)
    if not folder.is_dir():
        return written
    numbered = _subfolders(folder, NUMBERED)
    json_files = [name for name, keys in _REQUIRED_KEYS.items() if keys <= _json_object(folder / name).keys()]
    has_trained = "run.json" in json_files

    for model in (folder, *numbered):
        written.add(_files_of_model(model, relative_to=folder))
    if has_trained or written.checksums:
        for scratch in _subfolders(folder, SCRATCH):
            written.scratch.add(scratch.name)
            _add_files_in_transit(written, scratch)
    if has_trained:
        for checkpoint in numbered:
            # Only a stock Trainer writes training_args.bin. Any other unknown one may have lost its manifest.
            if not written.knows(checkpoint.name) and not (checkpoint / "training_args.bin").exists():
                written.add(_usual_files_of_checkpoint(checkpoint))

    has_started = "args.json" in json_files and "ledger.json" in json_files
    if has_trained or has_started or written.checksums:
        names = json_files + _other_files_of_a_run(folder, has_trained)
    else:
        names = _files_without_a_run(folder, json_files, has_checkpoints=bool(numbered))
    written.add({name: checksum(folder / name) for name in names})
    return written


def is_report(path: Path) -> bool:
    return _REPORT_MARK in _head(path)[:_REPORT_MARK_WITHIN]


def _files_of_model(model: Path, relative_to: Path) -> dict[str, str]:
    """The checksums of the files that a model's manifest vouches for."""
    manifest = _json_object(model / MANIFEST)
    if "hf_clm_version" not in manifest:
        return {}
    checksums = {model / name: entry["xxh3"] for name, entry in manifest["files"].items()}
    checksums[model / MANIFEST] = checksum(model / MANIFEST)
    # Manifests leave out the model cards. peft writes cards too, but never at the top of a run folder.
    for card in {path.with_name(MODEL_CARD) for path in checksums}:
        is_pefts_card = _PEFT_CARD_MARK in _head(card) and card.parent != relative_to
        if _is_our_card(card) or is_pefts_card:
            checksums[card] = checksum(card)
    inside_model = [path for path in checksums if path.is_relative_to(model)]
    return {path.relative_to(relative_to).as_posix(): checksums[path] for path in inside_model}


def _add_files_in_transit(written: Written, scratch: Path) -> None:
    """A kill may have come while a model's files were moving, so its manifest vouches for them outside `scratch`."""
    files = _files_of_model(scratch, relative_to=scratch)
    if scratch.name == STAGING_PREFIX + FINAL:
        written.add(files)
        card = written.folder / MODEL_CARD
        if files and _is_our_card(card):
            written.add({MODEL_CARD: checksum(card)})
    else:
        _, _, model_name = scratch.name.partition("-")
        written.add({f"{model_name}/{name}": file_checksum for name, file_checksum in files.items()})


def _usual_files_of_checkpoint(checkpoint: Path) -> dict[str, str]:
    """Without a manifest, our entry in Trainer's state vouches for the files that every checkpoint has."""
    if "hf_clm" not in _json_object(checkpoint / TRAINER_STATE).get("stateful_callbacks", {}):
        return {}
    checksums = {}
    for path in checkpoint.rglob("*"):
        name = path.relative_to(checkpoint).as_posix()
        if path.is_file() and _CHECKPOINT_FILE.fullmatch(name):
            checksums[f"{checkpoint.name}/{name}"] = checksum(path)
    return checksums


def _other_files_of_a_run(folder: Path, has_trained: bool) -> list[str]:
    """These files prove little themselves, and count only where a run is known to have been."""
    names = []
    all_results = _json_object(folder / "all_results.json")
    if "train_loss" in all_results or "eval_tokens" in all_results:
        names.append("all_results.json")
    if is_report(folder / "report.html"):
        names.append("report.html")
    if has_trained:
        names += [path.relative_to(folder).as_posix() for path in folder.glob("profile/trace-rank*.json")]
    names += [name for name in LOGS if _is_log(folder / name, may_be_empty=has_trained)]
    return names


def _files_without_a_run(folder: Path, json_files: list[str], has_checkpoints: bool) -> list[str]:
    names = []
    # `hf-clm prepare` leaves only a ledger.
    if "ledger.json" in json_files:
        names.append("ledger.json")
    # An evaluation leaves its scores beside the model.
    if "eval_results.json" in json_files and (folder / "config.json").exists():
        names.append("eval_results.json")
    # Our callbacks leave logs beside a stock Trainer's checkpoints.
    if has_checkpoints:
        names += [name for name in LOGS if _is_log(folder / name, may_be_empty=False)]
    return names


def _is_our_card(path: Path) -> bool:
    head = _head(path)
    return any(mark in head for mark in _CARD_MARKS)


def _is_log(path: Path, may_be_empty: bool) -> bool:
    if path.is_file() and path.stat().st_size == 0:
        return may_be_empty
    first_line, _, _ = _head(path).partition(b"\n")
    return first_line.startswith(b"{") and STEP_KEY in first_line


def _subfolders(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.iterdir() if pattern.fullmatch(path.name) and path.is_dir()]


def _head(path: Path) -> bytes:
    """The start of a file, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""


def _json_object(path: Path) -> JsonObject:
    """The file's content, or an empty mapping if it is anything but a JSON object of a plausible size."""
    try:
        if path.stat().st_size >= _LARGEST_JSON_BYTES:
            return {}
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
