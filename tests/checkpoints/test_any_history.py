"""Random commands, settings and kills, against a folder that holds a user's files under names that we use too."""

import json
import os
import random
from pathlib import Path

import pytest

from benchmarks.forked import Ranks
from hf_clm.checkpoints import manifests
from tests import support

# Exit statuses.
REFUSED = 2
KILLED = 77
NOT_THE_OWNER = 78  # Code other than RunFolder has changed the folder.
# Runs a command, ends the process just before its nth change to the folder, and watches who makes the changes.
WATCHED = f"""
import itertools, os, sys, traceback
from hf_clm.cli import main

kill_at = int(sys.argv[1])
folder = os.path.abspath("out") + os.sep
changes = itertools.count(1)

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not writes and event not in ("os.remove", "os.rename", "os.truncate", "os.rmdir", "shutil.rmtree"):
        return
    paths = arguments[:2] if event == "os.rename" else arguments[:1]
    paths = [os.path.abspath(os.fsdecode(path)) for path in paths if not isinstance(path, int)]
    names = [path.removeprefix(folder) for path in paths if path.startswith(folder)]
    callers = {{os.path.basename(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe())}}
    if "run_folder.py" not in callers and any(not name.startswith("_partial-") for name in names):
        traceback.print_stack()
        os._exit({NOT_THE_OWNER})
    if names and next(changes) == kill_at:
        os._exit({KILLED})

sys.addaudithook(watch)
sys.exit(main(sys.argv[2:]))
"""
NAMES = [
    *("README.md", "report.html", "args.json", "run.json", "ledger.json", "metrics.jsonl", "config.json"),
    *("tokenizer.json", "eval_results.json", "manifest.json", "model.safetensors", "epoch-1/config.json"),
    *("samples.jsonl", "model.safetensors.bak", "adapter/notes", "profile/notes", "profile/trace-rank0.json"),
    *("checkpoint-2/notes", "checkpoint-4/notes", "checkpoint-77/optimizer.pt", "epoch-1/notes", "epoch-2/README.md"),
    *("_partial-checkpoint-2/notes", "_replaced-epoch-1/notes", "_removed-notes/notes", "_args.json.partial"),
]
SETTINGS = {
    "save_steps": [None, 1, 2], "save_total_limit": [None, 1, 1, 2], "num_train_epochs": [2, 2, 3],
    "sample_prompts": [None, None, ["the"]], "profile_steps": [0, 0, 0, 1],
}  # fmt: skip
COMMANDS = [*["train"] * 6, "start over", "named", "from its export", "evaluate", "prepare", "check", "report"]


class User:
    def __init__(self, draw):
        self.draw = draw
        self.files = {}

    def add_a_file(self):
        path = Path("out", self.draw.choice(NAMES))
        # A folder for work in progress is the run's for as long as a kill leaves it there.
        if not (path.parent.name.startswith("_") and path.parent.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"text": f"the user's, {self.draw.random()}"}) + "\n")
            self.files[path] = support.contents(path.parent)[path]

    def move_away_what_was_named(self, error):
        for path in [path for path in self.files if "/".join(path.parts[:2]) in error]:
            path.unlink()
            del self.files[path]
            if not any(path.parent.iterdir()) and path.parent != Path("out"):
                path.parent.rmdir()


def whole_checkpoints():
    """One that was moved aside for its successor counts, since the next start moves it back."""
    folders = [*Path("out").glob("checkpoint-*"), *Path("out").glob("_replaced-checkpoint-*")]
    return sorted(folder for folder in folders if manifests.damage(folder) is None)


def arguments(name, settings, draw):
    if name == "report":
        return ["report", "out"]
    given = {key: draw.choice(values) for key, values in SETTINGS.items()}
    if name == "start over":
        given |= {"overwrite_output_dir": True, "resume_from_checkpoint": False}
    if name == "from its export":
        given |= {"overwrite_output_dir": True, "resume_from_checkpoint": False, "model_name_or_path": "out/epoch-1"}
    if name == "named" and whole_checkpoints():
        given["resume_from_checkpoint"] = str(draw.choice(whole_checkpoints()))
    if name == "evaluate":
        given["do_eval"] = True
    if settings.get("load_best_model_at_end"):
        given["save_steps"] = given["save_steps"] or 1
    return [name if name in ("prepare", "check") else "train", support.command({**settings, **given})[-1]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("HF_CLM_HISTORIES", 3))))
def test_the_users_files_are_unchanged_and_a_whole_checkpoint_exists(seed, text_settings):
    draw = random.Random(seed)
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_steps": 1}
    settings = {**text_settings, "output_dir": "out", "max_train_samples": 16, "sample_max_new_tokens": 2}
    settings |= [{}, {"lora_r": 2}, best][seed % 3]
    Path("watched.py").write_text(WATCHED)
    user = User(draw)

    def run(name, kill_at):
        before = support.contents("out")
        had_a_checkpoint = bool(whole_checkpoints())
        command = ["watched.py", str(kill_at), *arguments(name, settings, draw)]
        status = Ranks(command, folder=Path(), log=Path("log.txt")).wait()
        output = f"{name} {command}\n{Path('log.txt').read_text()}"

        assert status in (0, REFUSED, KILLED), output
        assert user.files.items() <= support.contents("out").items(), output
        if status == REFUSED:
            # Even a refused start moves back a folder that a killed one had moved aside.
            moved_aside = any("_replaced-" in str(path) for path in before if path not in user.files)
            assert moved_aside or support.contents("out") == before, output
            user.move_away_what_was_named(output)
        if name == "from its export" and Path("out/epoch-1/config.json") in before:
            assert status != 0 or "epoch-1/config.json" in str(user.files), output
        assert whole_checkpoints() or not had_a_checkpoint or name == "start over", output
        return status

    user.add_a_file()
    statuses = []
    while len(statuses) < 10 or KILLED not in statuses:
        assert len(statuses) < 60, "the history never got as far as a kill"
        if draw.random() < 0.5 and statuses[-1:] != [REFUSED]:
            user.add_a_file()
        name = draw.choice(COMMANDS)
        never_early_or_late = [0, draw.randint(1, 40), draw.randint(1, 160)]
        statuses.append(run(name, kill_at=draw.choice(never_early_or_late)))

    # No history is a dead end: a user who does what the errors say gets a finished run.
    assert any(run("start over", kill_at=0) == 0 for _ in range(8)), Path("log.txt").read_text()
    assert whole_checkpoints()
