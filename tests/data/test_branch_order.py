"""The samples that reach the steps of real branches."""

import json
import os
import shutil
from pathlib import Path

import pytest

import hf_clm
from hf_clm.data.sampling import branching
from hf_clm.data.sampling.loader import StepLoader
from hf_clm.errors import UserError
from hf_clm.evaluation.step_loss import StepLoss
from tests import support
from tests.support import distance, logged

pytestmark = pytest.mark.slow
SIZES = {"a": 45, "b": 38, "c": 30}
LENGTH = 8
STREAMED = {"streaming": True, "shuffle_buffer": 10}


def rows_of(name):
    """Each half of a row tells its source, its number, and which half it is."""
    first = 3 + "abc".index(name)
    return [[first, 10 + number, 6, 6, first, 10 + number, 7, 7] for number in range(SIZES[name])]


def mixture(**weights):
    return [{"path": f"{name}.jsonl", "name": name, "weight": weight} for name, weight in weights.items()]


def watched(count):
    """Makes StepLoss.count note each step's samples in a file of this rank's."""

    def count_and_note(self, trainer, micro_batches):
        samples = [row for batch in micro_batches for row in batch["input_ids"].tolist() if len(row) > 2]
        with open(f"{Path(trainer.args.output_dir).name}-{os.environ.get('RANK', 0)}.seen", "a") as file:
            print(json.dumps([trainer.state.global_step + 1, samples]), file=file)
        return count(self, trainer, micro_batches)

    return count_and_note


def steps_of(run):
    """Each step's samples. Those of a step that was taken twice are the later ones."""
    steps = {}
    for file in sorted(Path().glob(f"{run}-*.seen")):
        for step, samples in dict(map(json.loads, file.read_text().splitlines())).items():
            steps.setdefault(step, []).extend(map(tuple, samples))
    return steps


def samples_of(run, until=1000):
    return [sample for step, samples in steps_of(run).items() if step <= until for sample in samples]


@pytest.fixture
def common(base, monkeypatch):
    monkeypatch.setattr(StepLoss, "count", watched(StepLoss.count))
    for name in SIZES:
        support.write_jsonl(f"{name}.jsonl", rows_of(name))
    return {
        "model_name_or_path": base, "use_cpu": True, "per_device_train_batch_size": 2, "global_batch_size": 4,
        "lr_scheduler_type": "constant", "logging_steps": 1, "save_steps": 3, "save_total_limit": 50,
        "export_epochs": False,
    }  # fmt: skip


def resume_after(step, settings):
    """As after a kill. Returns the weights that the uninterrupted run had ended on."""
    folder = Path(settings["output_dir"])
    uninterrupted = {name: tensor.clone() for name, tensor in support.weights(folder).items()}
    (folder / "model.safetensors").unlink()
    for checkpoint in folder.glob("checkpoint-*"):
        if int(checkpoint.name.split("-")[1]) > step:
            shutil.rmtree(checkpoint)
    hf_clm.train(settings)
    return uninterrupted


@pytest.mark.parametrize("drops_last", [True, False])
def test_another_batch_takes_the_rest_of_the_epoch_and_then_whole_ones(common, drops_last):
    settings = common | {"train_file": "a.jsonl", "num_train_epochs": 2, "dataloader_drop_last": drops_last}
    hf_clm.train(settings, output_dir="trunk", per_device_train_batch_size=4, dataloader_drop_last=False)
    branch = settings | {"output_dir": "branch", "branch_from": "trunk/checkpoint-3", "global_batch_size": 10}
    hf_clm.train(branch | {"merge_micro_batches": 1, "export_epochs": True})

    in_order = samples_of("trunk")
    assert samples_of("branch") == (in_order[12:42] + in_order[45:85] if drops_last else in_order[12:])
    epochs = dict(zip(steps_of("branch"), logged("branch", "train/epoch"), strict=True))
    assert [step for step, epoch in epochs.items() if epoch in (1, 2)] == ([6, 10] if drops_last else [7, 12])
    assert Path("branch/epoch-1").is_dir() and Path("branch/epoch-2").is_dir()


@pytest.mark.parametrize("reading", [{}, STREAMED], ids=["stored", "streamed"])
def test_a_changed_mixture_and_a_branch_of_it_resume_without_their_trunks(common, reading, capsys):
    common |= reading
    hf_clm.train(common, output_dir="trunk", train_file=mixture(a=1, b=1), max_steps=4)
    first = common | {"output_dir": "first", "branch_from": "trunk/checkpoint-3", "global_batch_size": 2}
    first |= {"train_file": mixture(c=1, b=2), "max_steps": 11}
    hf_clm.train(first)
    assert "b goes on with the samples that the trunk has not seen" in capsys.readouterr().out
    second = common | {"output_dir": "second", "branch_from": "first/checkpoint-9", "block_size": 4}
    second |= {"train_file": mixture(a=1, b=1, c=1), "max_steps": 20}
    hf_clm.train(second)

    samples = samples_of("trunk", until=3) + samples_of("first", until=9) + samples_of("second")
    halves = [sample[start : start + 4] for sample in samples for start in range(0, len(sample), 4)]
    assert len(halves) == len(set(halves)) == 24 + 24 + 44
    for number, name in enumerate("abc"):
        assert logged("second", f"train/{name}/tokens")[-1] == 4 * sum(half[0] == 3 + number for half in halves)

    logs = logged("second", "train/b/loss"), logged("second", "train/b/tokens")
    shutil.rmtree("trunk")
    assert distance(resume_after(6, first), "first") == 0
    shutil.rmtree("first")
    assert distance(resume_after(15, second), "second") == 0
    assert distance(resume_after(9, second), "second") == 0
    assert (logged("second", "train/b/loss"), logged("second", "train/b/tokens")) == logs


WATCHED = """
from hf_clm.evaluation.step_loss import StepLoss
from tests.data.test_branch_order import watched
StepLoss.count = watched(StepLoss.count)
hf_clm.train(settings)
"""


@pytest.mark.parametrize("reading", [{"dataloader_drop_last": False}, STREAMED], ids=["stored", "streamed"])
def test_two_processes_go_on_from_one_with_another_batch(common, reading):
    settings = common | reading | {"train_file": mixture(a=1, b=1)}
    hf_clm.train(settings, output_dir="trunk", per_device_train_batch_size=4, max_steps=26, save_steps=14)
    branch = {"output_dir": "branch", "branch_from": "trunk/checkpoint-14", "global_batch_size": 8, "max_steps": 19}
    support.forked(settings | branch, 2, support.script(WATCHED))
    in_order = iter(samples_of("trunk")[56:])
    assert list(steps_of("branch")) == [15, 16, 17, 18, 19]
    for samples in steps_of("branch").values():
        assert sorted(samples) == sorted(next(in_order) for _ in samples)
    assert len(samples_of("branch")) == (40 if "streaming" in reading else 36)  # The epoch ends on a short step.


def train_as_an_earlier_version(settings, monkeypatch):
    """It neither counts by source, nor records how far each is read."""
    record = branching.record

    def only_the_stream(state, *arguments, **options):
        record(state, *arguments, **options)
        del state["data"]

    with monkeypatch.context() as patch:
        patch.setattr(branching, "record", only_the_stream)
        patch.setattr(StepLoader, "source_names", ())
        hf_clm.train(settings)


@pytest.mark.parametrize("reading", [{"max_train_samples": 70}, STREAMED], ids=["stored", "streamed"])
def test_a_trunk_of_an_earlier_version(common, reading, monkeypatch, capsys):
    trunk = common | reading | {"train_file": mixture(a=1, b=2), "max_steps": 6}
    hf_clm.train(trunk, output_dir="new")
    train_as_an_earlier_version(trunk | {"output_dir": "old"}, monkeypatch)
    branch = trunk | {"train_file": mixture(b=1, c=1, a=3), "block_size": 4, "max_steps": 9}
    for version in ("old", "new"):
        hf_clm.train(branch, output_dir=f"from_{version}", branch_from=f"{version}/checkpoint-3")
    assert samples_of("from_old") == samples_of("from_new")

    fewer = trunk | {"train_file": "a.jsonl", "output_dir": "fewer", "branch_from": "old/checkpoint-3"}
    if "streaming" in reading:
        with pytest.raises(UserError, match="only with all the trunk's sources at hand"):
            hf_clm.train(fewer)
    else:
        hf_clm.train(fewer)
        assert "how far the trunk had read is an estimate" in capsys.readouterr().out
        hf_clm.train(fewer, output_dir="exact", branch_from="new/checkpoint-3")
        assert samples_of("fewer") == samples_of("exact")

    hf_clm.train(trunk, output_dir="old", max_steps=8)
    assert len(logged("old", "train/b/loss")) == 2 and not logged("old", "train/b/tokens")
