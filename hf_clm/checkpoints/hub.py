"""push_to_hub. Trainer's own would upload the whole run folder, with every epoch's export and the user's own files."""

import glob
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from hf_clm.errors import first_line
from hf_clm.system import console, disk
from hf_clm.system.ownership import MANIFEST, written_by_a_run

_NOT_THE_MODEL = [
    *("_*", "manifest.json", "run.json", "passes.json"),
    *("*.pt", "*.pth", "*_fsdp*", "optimizer*", "global_step*", "latest", "zero_to_fp32.py"),
]
# Left from an earlier push, each of these could be loaded in place of the new weights.
_EARLIER_WEIGHTS = [
    *("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
]


def push(
    folder: Path, repository: str, args: Any, message: str, path_in_repo: str | None = None, **options: Any
) -> Any:
    """The model in `folder` to the repository's root, or all that the run wrote there to `path_in_repo`."""
    from huggingface_hub import HfApi

    names = _files_of_the_run(folder)
    if path_in_repo is None:
        names = {name for name in names if not any(fnmatch(name, pattern) for pattern in _NOT_THE_MODEL)}
        # At the root, loaders would put an adapter on top of any merged model that is there.
        if "config.json" not in names:
            path_in_repo = "adapter"
            names -= {"trainer_state.json"}
    options = {"token": args.hub_token, "revision": args.hub_revision, **options}
    return HfApi().upload_folder(
        repo_id=repository,
        folder_path=folder,
        path_in_repo=path_in_repo,
        commit_message=message,
        allow_patterns=[glob.escape(name) for name in sorted(names)],
        delete_patterns=_EARLIER_WEIGHTS,
        **options,
    )


def _files_of_the_run(folder: Path) -> set[str]:
    """Those of the export or checkpoint, and the run's records beside them."""
    listed = {MANIFEST, "README.md", *disk.read_json(folder / MANIFEST)["files"]}
    others = [path for path in folder.iterdir() if path.is_file() and path.name not in listed]
    return listed | {path.name for path in others if written_by_a_run(path)}


def push_checkpoint(folder: Path, repository: str, args: Any) -> None:
    """As `hub_strategy` asks. The hub's troubles do not stop training."""
    place = {"checkpoint": "last-checkpoint", "all_checkpoints": folder.name}.get(args.hub_strategy.value)
    try:
        if args.hub_strategy != "end":
            push(folder, repository, args, f"Training in progress, {folder.name}")
        if place:
            push(folder, repository, args, f"Add {folder.name}", place)
    except Exception as error:  # the hub's client has many kinds
        console.warn(f"{folder.name} is saved, but pushing it failed: {first_line(error)}.")
