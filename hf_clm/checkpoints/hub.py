"""push_to_hub. Trainer's own would upload the whole run folder, with every epoch's export."""

from pathlib import Path
from typing import Any

from .. import console
from ..errors import first_line

_NOT_THE_MODEL = [
    *("_*", "checkpoint-*", "epoch-*", "wandb/*", "profile/*", "manifest.json", "run.json", "passes.json"),
    *("*.pt", "*.pth", "*_fsdp*", "optimizer*", "global_step*", "latest", "zero_to_fp32.py"),
]


def push(
    folder: Path, repository: str, args: Any, message: str, path_in_repo: str | None = None, **options: Any
) -> Any:
    """The model in `folder` to the repository's root, or all of the folder to `path_in_repo`."""
    from huggingface_hub import HfApi

    options = {"token": args.hub_token, "revision": args.hub_revision, **options}
    return HfApi().upload_folder(
        repo_id=repository,
        folder_path=folder,
        path_in_repo=path_in_repo,
        commit_message=message,
        ignore_patterns=None if path_in_repo else _NOT_THE_MODEL,
        **options,
    )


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
