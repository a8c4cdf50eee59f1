"""Recognising a run's files in a folder from a release that kept no record of them.

A name is never enough. A model proves itself by its manifest, and the other files need both the content that hf-clm
gives them and a sign that a run was there.
"""

import json
import re
from pathlib import Path

from hf_clm.system.ownership import LOGS, MANIFEST, NUMBERED, SCRATCH, STEP_KEY, Written, checksum

# Keys that each of these files always has.
_KEYS = {
    "run.json": {"format_version", "identity"},
    "passes.json": {"format_version", "settings", "size"},
    "args.json": {"_format_version", "_defaults"},
    "ledger.json": {"format_version", "train", "eval"},
    "trainer_state.json": {"global_step", "stateful_callbacks"},
    "train_results.json": {"train_loss", "train_runtime"},
    "eval_results.json": {"eval_loss", "eval_tokens"},
}
_REPORT_HEAD = (
    b"""<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_CHECKPOINT_FILE = re.compile(
    r"manifest\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|generation_)?config\.json"
    r"|tokenizer(_config)?\.json|chat_template\.jinja|trainer_state\.json|(optimizer|scheduler|scaler)\.(pt|bin)"
    r"|rng_state(_\d+)?\.pth|latest|zero_to_fp32\.py|global_step\d+/.*\.pt|pytorch_model_fsdp\.bin"
)
_LARGEST_RECORD = 1 << 28


def recognise(folder: Path) -> Written:
    written = Written(folder)
    if not folder.is_dir():
        return written
    numbered = [path for path in folder.iterdir() if NUMBERED.fullmatch(path.name) and path.is_dir()]
    for model in (folder, *numbered):
        written.add(_files_of_model(model, folder))
    names = [name for name, keys in _KEYS.items() if keys <= _mapping(folder / name).keys()]
    trained = "run.json" in names
    if trained or written.checksums:
        written.scratch = {path.name for path in folder.iterdir() if SCRATCH.fullmatch(path.name) and path.is_dir()}
    for name in written.scratch:
        # A kill may have come while these files were on their way into or out of this folder.
        place = "" if name == "_partial-model" else name.split("-", 1)[1] + "/"
        files = _files_of_model(folder / name, folder / name)
        written.add({place + file: value for file, value in files.items()})
        if files and not place and _is_our_card(folder / "README.md"):
            written.add({"README.md": checksum(folder / "README.md")})
    for path in numbered if trained else []:
        if not written.knows(path.name) and not (path / "training_args.bin").exists():  # its manifest is lost
            written.add(_usual_files_of_checkpoint(path))

    if written.checksums or trained or {"args.json", "ledger.json"} <= set(names):
        if _mapping(folder / "all_results.json").keys() & {"train_loss", "eval_tokens"}:
            names.append("all_results.json")
        if is_report(folder / "report.html"):
            names.append("report.html")
        names += [path.relative_to(folder).as_posix() for path in folder.glob("profile/trace-rank*.json") if trained]
        names += [name for name in LOGS if _is_log(folder / name, may_be_empty=trained)]
    else:
        # `hf-clm prepare` leaves only a ledger, an evaluation leaves its scores beside the model, and our callbacks
        # leave logs beside a stock Trainer's checkpoints.
        alone = ["ledger.json", "eval_results.json"] if (folder / "config.json").exists() else ["ledger.json"]
        names = [name for name in names if name in alone]
        names += [name for name in LOGS if numbered and _is_log(folder / name, may_be_empty=False)]
    written.add({name: checksum(folder / name) for name in names})
    return written


def is_report(path: Path) -> bool:
    return _REPORT_HEAD in _start_of(path)[:1000]


def _files_of_model(model: Path, folder: Path) -> dict[str, str]:
    manifest = _mapping(model / MANIFEST)
    if "hf_clm_version" not in manifest:
        return {}
    files = {model / name: entry["xxh3"] for name, entry in manifest["files"].items()}
    files[model / MANIFEST] = checksum(model / MANIFEST)
    # Manifests leave out the model cards. Those in subfolders and checkpoints are peft's.
    for card in {path.with_name("README.md") for path in files}:
        if _is_our_card(card) or (b"library_name: peft" in _start_of(card) and card.parent != folder):
            files[card] = checksum(card)
    return {path.relative_to(folder).as_posix(): value for path, value in files.items() if path.is_relative_to(model)}


def _is_our_card(path: Path) -> bool:
    """The second mark is that of ClmTrainer.create_model_card."""
    return any(mark in _start_of(path) for mark in (b"trained with hf-clm", b"- generated_from_trainer"))


def _usual_files_of_checkpoint(checkpoint: Path) -> dict[str, str]:
    if "hf_clm" not in _mapping(checkpoint / "trainer_state.json").get("stateful_callbacks", {}):
        return {}
    files = [path for path in checkpoint.rglob("*") if path.is_file()]
    return {
        path.relative_to(checkpoint.parent).as_posix(): checksum(path)
        for path in files
        if _CHECKPOINT_FILE.fullmatch(path.relative_to(checkpoint).as_posix())
    }


def _is_log(path: Path, may_be_empty: bool) -> bool:
    if path.is_file() and path.stat().st_size == 0:
        return may_be_empty
    return _start_of(path).startswith(b"{") and STEP_KEY in _start_of(path).partition(b"\n")[0]


def _start_of(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1 << 16)
    except OSError:
        return b""


def _mapping(path: Path) -> dict:
    try:
        value = json.loads(path.read_bytes()) if path.stat().st_size < _LARGEST_RECORD else None
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
