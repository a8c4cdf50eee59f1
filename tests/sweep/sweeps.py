"""Writing a sweep's file, and looking at its folder."""

import json
from pathlib import Path

from hf_clm.cli import main
from hf_clm.system import sweep_record


def write(settings, swept, **more):
    Path("sweep.json").write_text(json.dumps({**settings, **more, "sweep": swept}))
    return "sweep.json"


def sweep(settings, swept, *flags, status=0, **more):
    assert main(["sweep", write(settings, swept, **more), *flags]) == status


def trials(folder="out"):
    return sweep_record.read(Path(folder)).trials


def states(folder="out"):
    return [trial.state for trial in trials(folder)]
