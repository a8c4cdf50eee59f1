"""Running the same command again."""

import shutil
from pathlib import Path
from threading import Event

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import hf_clm
from hf_clm import UserError
from hf_clm.checkpoints import manifests
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.saver import Saver
from hf_clm.config.launch import planning_for
from hf_clm.config.settings import from_python
from hf_clm.errors import RunError
from hf_clm.job import recovery
from hf_clm.job.preparing import prepare_job
from hf_clm.speed.micro_batches import MicroBatchPlan
from tests import support
from tests.support import contents, distance, logged


class Killed(BaseException):
    pass


class DieAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Killed


def killed(settings, step, **more):
    """Train, and end abruptly once `step` steps are done."""
    with pytest.raises(Killed):
        hf_clm.train(settings, **more, callbacks=[DieAt(step)])


def kept(folder="out"):
    """The steps of the checkpoints that are there."""
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in Path(folder).glob("checkpoint-*"))


def history(folder):
    """The logs, without their timings."""
    return [
        {key: value for key, value in line.items() if not key.endswith(("second", "runtime"))}
        for line in support.lines(folder)
    ]


@pytest.fixture
def settings(settings):
    support.tiny_model("gpt2", resid_pdrop=0.2, attn_pdrop=0.2).save_pretrained("dropout")
    return {**settings, "model_name_or_path": "dropout", "logging_steps": 3}


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("given", "step"),
    [
        ({}, 3), ({}, 8), ({"save_steps": 4}, 5),
        ({"save_steps": 3, "eval_strategy": "epoch", "eval_on_start": True}, 7),
        ({"save_minutes": 1e-9, "dataloader_drop_last": False}, 10), ({"save_steps": 4, "recipe": "trainer"}, 9),
        ({"save_steps": 4, "lora_r": 2, "lora_dropout": 0.1, "dtype": "bfloat16"}, 9),
        ({"save_steps": 4, "optim": "muon"}, 9),
        ({"save_steps": 4, "streaming": True, "max_steps": 14, "shuffle_buffer": 11}, 9),
        ({"save_steps": 4, "restore_callback_states_from_checkpoint": True, "merge_micro_batches": 2}, 9),
    ],
    ids=str,
)  # fmt: skip
def test_a_resumed_run_is_the_uninterrupted_one(given, step, settings):
    hf_clm.train(settings, **given, output_dir="whole")
    killed(settings, step, **given)
    with open("out/metrics.jsonl", "a") as file:
        file.write('{"optimizer_step": 9, "train/lo')
    hf_clm.train(settings, **given)
    assert distance("out", "whole") == 0
    assert history("out") == history("whole")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({"num_train_epochs": 3.5}, [18, 21]),
        ({"save_steps": 5, "num_train_epochs": 3}, [5, 6, 10, 12, 15, 18]),
        ({"save_steps": 2, "save_total_limit": 3}, [8, 10, 12]),
        ({"save_steps": 5, "save_total_limit": 1}, [12]),
        ({"save_strategy": "epoch", "num_train_epochs": 3}, [6, 12, 18]),
        ({"save_strategy": "no"}, []),
    ],
    ids=str,
)
def test_which_checkpoints_stay(given, steps, settings):
    hf_clm.train(settings, **given)
    assert kept() == steps
    assert Path("out/epoch-1").is_dir()
    for folder in Path("out").glob("*-[0-9]*"):
        assert manifests.damage(folder) is None
        AutoModelForCausalLM.from_pretrained(folder)


def flip(path):
    """Change one bit of a file."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "harm", "problem"),
    [
        ("optimizer.pt", Path.unlink, "optimizer.pt is missing"),
        ("model.safetensors", flip, "model.safetensors has been altered"),
        ("rng_state.pth", lambda path: path.write_bytes(b""), "rng_state.pth has the wrong size"),
        ("manifest.json", lambda path: path.write_text("{"), "its manifest.json is missing or unreadable"),
    ],
)
def test_a_damaged_checkpoint_is_not_used(name, harm, problem, settings, capsys):
    hf_clm.train(settings, output_dir="whole")
    killed(settings, 5, save_steps=2)
    harm(Path("out/checkpoint-4", name))
    shutil.copytree("out", "hopeless")
    hf_clm.train(settings)
    assert f"checkpoint-4: {problem}" in capsys.readouterr().err
    assert distance("out", "whole") == 0
    harm(Path("hopeless/checkpoint-2", name))
    with pytest.raises(UserError, match="none is whole"):
        hf_clm.train(settings, output_dir="hopeless")


def test_a_finished_run_changes_nothing_and_starts_over_only_when_told_twice(settings, capsys):
    hf_clm.train(settings)
    Path("out/notes.txt").write_text("mine")
    before = contents("out")
    hf_clm.train(settings)
    hf_clm.train(settings, overwrite_output_dir=True)
    assert capsys.readouterr().out.count("is finished") == 2
    for given in ({"seed": 1, "overwrite_output_dir": True}, {"resume_from_checkpoint": False}):
        with pytest.raises(UserError, match="start over"):
            hf_clm.train(settings, **given)
    with pytest.raises(UserError, match="fewer than one global batch"):
        hf_clm.train(settings, global_batch_size=64, overwrite_output_dir=True, resume_from_checkpoint=False)
    assert contents("out") == before
    hf_clm.train(settings, max_steps=2, overwrite_output_dir=True, resume_from_checkpoint=False)
    assert kept() == [2]
    assert not Path("out/epoch-1").exists()
    assert Path("out/notes.txt").exists()
    assert logged("out", "optimizer_step") == [2, 2]


def test_changed_settings_are_named(settings):
    killed(settings, 8)
    before = contents("out")
    support.tiny_model("gpt2", seed=1, resid_pdrop=0.2, attn_pdrop=0.2).save_pretrained("other")
    for given, message in [
        ({"seed": 1}, "seed was 42 and is now 1"), ({"global_batch_size": 4}, "global batch was 8"),
        ({"learning_rate": 0.1}, "learning_rate was.*--resume_from_checkpoint true"),
        ({"adam_beta2": 0.9}, "adam_beta2"),
        ({"num_train_epochs": 1.5}, "steps was 12 and is now 9"), ({"model_name_or_path": "other"}, "base model"),
        ({"config_overrides": "resid_pdrop=0.3"}, "resid_pdrop was 0.2"), ({"block_size": 10}, "block_size"),
        ({"train_file": support.write_jsonl("b.jsonl", support.id_rows(50)[::-1])}, "training data"),
    ]:  # fmt: skip
        with pytest.raises(UserError, match=message):
            hf_clm.train(settings, **given)
    assert contents("out") == before
    shutil.move(settings["train_file"], "moved.json")
    hf_clm.train(settings, train_file="moved.json", per_device_train_batch_size=4, logging_steps=1, fast=False)
    assert logged("out", "optimizer_step")[3:6] == [7, 8, 9]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("schedule", ["onecycle", "cosine"])
@pytest.mark.parametrize(
    "change", [{"num_train_epochs": 3}, {"learning_rate": 5e-3, "resume_from_checkpoint": True}], ids=str
)
def test_a_longer_run_or_another_rate_continues_on_the_new_schedule(schedule, change, settings, capsys):
    settings |= {"lr_scheduler_type": schedule, "logging_steps": 1}
    hf_clm.train(settings, **change, output_dir="new")
    killed(settings, 8)
    hf_clm.train(settings, **change)
    assert "continues on the new schedule" in capsys.readouterr().out
    assert logged("out", "train/learning_rate")[6:] == logged("new", "train/learning_rate")[6:]


def test_a_finished_run_can_be_made_longer(settings):
    hf_clm.train(settings, max_steps=4)
    hf_clm.train(settings, max_steps=7)
    assert kept() == [6, 7]
    assert distance("out", "out/checkpoint-7") == 0


@pytest.mark.slow
def test_a_named_checkpoint_given_again_goes_on_from_where_it_got_to(settings, capsys):
    hf_clm.train(settings, save_steps=2)
    branch = {**settings, "save_steps": 2, "learning_rate": 5e-3, "resume_from_checkpoint": "out/checkpoint-2"}
    hf_clm.train(branch, output_dir="elsewhere")
    killed(branch, 7)
    capsys.readouterr()
    hf_clm.train(branch)
    assert "resuming after step 6" in capsys.readouterr().out
    assert distance("out", "elsewhere") == 0
    assert history("out") == history("elsewhere")


def test_a_stock_trainers_folder_is_refused_unless_its_checkpoint_is_named(settings, base):
    rows = [{"input_ids": row} for row in support.id_rows(50)]
    args = TrainingArguments("out", max_steps=2, use_cpu=True)
    model = AutoModelForCausalLM.from_pretrained(base)
    Trainer(model, args, data_collator=hf_clm.ClmCollator(), train_dataset=rows).train()
    settings |= {"model_name_or_path": base, "recipe": "trainer"}
    with pytest.raises(UserError, match="holds a different run"):
        hf_clm.train(settings)
    assert hf_clm.train(settings, resume_from_checkpoint="out/checkpoint-2").state.global_step == 14


def test_two_live_runs_cannot_share_a_folder(settings):
    with RunFolder(Path("out")).locked(), pytest.raises(UserError, match="in use by another run"):
        hf_clm.train(settings)


def test_resuming_runs_no_code_from_the_checkpoint(settings):
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    killed(settings, 8)
    folder = Path("out/checkpoint-6")
    torch.save(Payload(), folder / "optimizer.pt")
    manifests.seal(folder, manifests.read_manifest(folder))
    with pytest.raises(Exception, match="Weights only load failed"):
        hf_clm.train(settings)
    assert not Path("ran").exists()


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(settings, monkeypatch):
    hf_clm.train(settings, output_dir="whole")
    save = torch.save

    def save_until_the_disk_is_full(value, path):
        save(value, "/dev/full" if "checkpoint-4" in str(path) else path)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_until_the_disk_is_full)
        with pytest.raises(RunError, match=r"cannot write .*checkpoint-4.*make space"):
            hf_clm.train(settings, save_steps=2, save_total_limit=1)
    assert kept() == [2]
    assert not list(Path("out").glob("_partial*"))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1, 1, 1000))
        with pytest.raises(UserError, match="Make space"):
            hf_clm.train(settings)
    hf_clm.train(settings)
    assert distance("out", "whole") == 0


def test_a_background_write_holds_the_state_of_its_own_step(settings, monkeypatch):
    hf_clm.train(settings, output_dir="whole", save_steps=4)
    moved_on = Event()
    write = Saver._write

    class Signal(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                moved_on.set()

    def write_after_the_next_step(*arguments):
        assert moved_on.wait(30), "training waited for the write"
        write(*arguments)

    monkeypatch.setattr(Saver, "_write", write_after_the_next_step)
    hf_clm.train(settings, save_steps=4, callbacks=[Signal()])
    assert distance("out/checkpoint-4", "whole/checkpoint-4") == 0
    written = torch.load("out/checkpoint-4/optimizer.pt")["state"]
    expected = torch.load("whole/checkpoint-4/optimizer.pt")["state"]
    torch.testing.assert_close(written, expected, rtol=0, atol=0)


class OutOfMemory(TrainerCallback):
    """A device that holds `rows` rows, once training is under way."""

    def __init__(self, rows):
        self.rows = rows

    def on_step_begin(self, args, state, control, **_):
        if state.global_step >= 7 and args.per_device_train_batch_size > self.rows:
            raise torch.OutOfMemoryError("CUDA out of memory")


def test_out_of_memory_under_fsdp_shards_the_gradients_before_it_shrinks_the_micro_batch(settings):
    given = {"fsdp": True, "global_batch_size": 32, "per_device_train_batch_size": 8}
    with planning_for(2):
        job = prepare_job(from_python(settings, given, ()))
    folder = RunFolder(Path("out"))
    tried = [MicroBatchPlan(8)]
    for _ in range(2):
        with pytest.raises(RunError, match="sharded gradients"):
            recovery.after_out_of_memory(job, folder, tried[-1], may_split=True)
        tried.append(recovery.stored_plan(job, folder))
    assert tried[1:] == [MicroBatchPlan(8, shard_gradients=True), MicroBatchPlan(4, shard_gradients=True)]


@pytest.mark.slow
def test_out_of_memory_goes_on_with_smaller_micro_batches(settings, base):
    settings["model_name_or_path"] = base
    hf_clm.train(settings, output_dir="whole")
    trainer = hf_clm.train(settings, merge_micro_batches=4, callbacks=[OutOfMemory(2)])
    assert trainer.args.per_device_train_batch_size == 2
    assert distance("out", "whole") < 1e-5
    assert logged("out", "optimizer_step") == logged("whole", "optimizer_step")
    model = AutoModelForCausalLM.from_pretrained(base)
    hf_clm.train(
        support.without(settings, "model_name_or_path"),
        model=model,
        output_dir="object",
        save_strategy="no",
        callbacks=[OutOfMemory(1)],
    )
    assert distance("object", "whole") < 1e-5
    with pytest.raises(RunError, match=r"--per_device_train_batch_size.*--activation_checkpointing"):
        hf_clm.train(settings, output_dir="never", callbacks=[OutOfMemory(0)])


@pytest.mark.slow
def test_out_of_memory_on_one_of_two_ranks_exits_and_the_same_command_continues(settings, base):
    settings |= {"model_name_or_path": base, "merge_micro_batches": 2}
    hf_clm.train(settings, output_dir="whole")
    source = """
from tests.checkpoints.test_resume import OutOfMemory
hf_clm.train(settings, callbacks=[OutOfMemory(2 if os.environ["RANK"] == "1" else 99)])
"""
    target = support.script(source)
    assert "Run the same command again" in support.forked(settings, 2, target, status=1)
    support.forked(settings, 2, target)
    assert distance("out", "whole") < 1e-5
