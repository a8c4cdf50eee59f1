"""The folder that output_dir and run_name name together."""

from collections.abc import Mapping
from pathlib import Path

from hf_clm.system.types import Json

DEFAULT_ROOT = Path("runs")


def folder_named_by(given: Mapping[str, Json]) -> Path | None:
    """None where the user left it to us."""
    root, run_name = given.get("output_dir"), given.get("run_name")
    if not root and not run_name:
        return None
    return Path(root or DEFAULT_ROOT).expanduser() / (run_name or "")
