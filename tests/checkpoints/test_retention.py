"""From the first checkpoint on, there is one to continue from."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import hf_clm
from hf_clm import UserError
from hf_clm.checkpoints import manifests, retention, run_folder
from tests import support
from tests.callbacks.test_spike_guard import Poison
from tests.checkpoints.test_resume import Killed, flip, kept, killed
from tests.support import contents, distance, read

# The highest loss counts as the best, so that the best model is an early one.
BEST = {"load_best_model_at_end": True, "greater_is_better": True, "eval_steps": 2, "save_steps": 2}


class Beginnings(TrainerCallback):
    """Notes the step and the checkpoints on disk, each time that training begins."""

    def __init__(self):
        self.steps = []
        self.checkpoints = []

    def on_train_begin(self, args, state, control, **_):
        self.steps.append(state.global_step)
        self.checkpoints.append(kept())


def beginnings(settings, callbacks=(), **more):
    seen = Beginnings()
    hf_clm.train(settings, **more, callbacks=[*callbacks, seen])
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "back_to", "first"), [(1, 24, 25), (None, 8, 9)])
def test_a_rollback_never_removes_the_last_checkpoint(limit, back_to, first, settings):
    given = {"spike_guard": "rollback", "max_steps": 30, "save_steps": 8, "save_total_limit": limit}
    given |= {"eval_strategy": "no", "export_epochs": False}
    assert beginnings(settings, **given, callbacks=[Poison({27, 28, 29})]).steps == [0, 24, 24, back_to]
    assert read("out", "ledger.json")["train"]["passed_over_steps"] == list(range(first, 30))


@pytest.mark.slow
def test_a_kill_within_a_rollback_does_not_bring_back_what_it_gave_up(settings, monkeypatch):
    given = {"spike_guard": "rollback", "max_steps": 26, "save_steps": 4, "eval_strategy": "no"}
    hf_clm.train(settings, **given, output_dir="whole", callbacks=[Poison({23, 24, 25})])
    remove = retention._remove

    def die_in_the_third(folder, checkpoints):
        if folder.read().get("rollbacks") == 3:
            raise Killed
        remove(folder, checkpoints)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(retention, "_remove", die_in_the_third)
        hf_clm.train(settings, **given, callbacks=[Poison({23, 24, 25})])
    assert beginnings(settings, **given).steps == [4]
    assert distance("out", "whole") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "newest", "rollbacks", "left"),
    [(1, 24, 0, [24]), (1, 28, 3, [28]), (3, 24, 3, [16])],
    ids=["pruning", "the last pruning", "a rollback"],
)
def test_the_next_start_finishes_a_removal_that_was_killed(limit, newest, rollbacks, left, settings, monkeypatch):
    """A rollback reaches as far as the oldest checkpoint, so one that was left over would change the weights."""
    given = {"spike_guard": "rollback", "max_steps": 28, "save_steps": 4, "save_total_limit": limit}
    given |= {"eval_strategy": "no", "export_epochs": False}
    spikes = {25, 26, 27}
    hf_clm.train(settings, **given, output_dir="whole", callbacks=[Poison(spikes)])
    remove = retention._remove

    def die(folder, checkpoints):
        if checkpoints and kept()[-1] == newest and folder.read().get("rollbacks", 0) == rollbacks:
            raise Killed
        remove(folder, checkpoints)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(retention, "_remove", die)
        hf_clm.train(settings, **given, callbacks=[Poison(spikes)])
    assert beginnings(settings, **given, callbacks=[Poison(spikes)]).checkpoints[0] == left
    assert kept() == kept("whole")
    assert distance("out", "whole") == 0


def test_a_start_that_cannot_use_the_newest_checkpoint_prunes_nothing(settings):
    killed(settings, 7, save_steps=2)
    flip(Path("out/checkpoint-6/model.safetensors"))
    assert beginnings(settings, save_steps=2, save_total_limit=1).checkpoints == [[2, 4, 6]]


def test_the_best_and_the_last_stay_at_a_limit_of_one(settings):
    trainer = hf_clm.train(settings, **BEST, save_total_limit=1)
    assert kept() == [2, 12]
    assert distance("out", "out/checkpoint-2") == 0
    assert trainer.args.save_total_limit == 1
    assert beginnings(settings, **BEST, save_total_limit=1, num_train_epochs=3).steps == [12]


def test_the_best_model_is_saved_also_between_the_steps_that_save(settings):
    hf_clm.train(settings, **{**BEST, "save_steps": 4})
    best_loss = max(support.logged("out", "eval/loss"))
    assert support.mean_loss("out", support.id_rows(7, seed=1)) == pytest.approx(best_loss)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("harm", [None, shutil.rmtree, lambda folder: flip(folder / "model.safetensors")])
def test_the_best_model_of_a_moved_run(harm, settings, capsys):
    killed(settings, 7, **BEST)
    shutil.move("out", "moved")
    if harm:
        harm(Path("moved/checkpoint-2"))
    hf_clm.train(settings, **BEST, output_dir="moved")
    assert distance("moved", f"moved/checkpoint-{4 if harm else 2}") == 0
    assert ("the best that is left, of step 4" in capsys.readouterr().err) == bool(harm)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["inside", "outside", "deleted"])
def test_a_moved_run_that_began_from_a_named_checkpoint_goes_on(source, settings):
    settings |= {"save_steps": 2, "save_total_limit": 1}
    killed(settings, 3, output_dir="old/trunk")
    folder = "trunk" if source == "inside" else "branch"
    killed(settings, 9, output_dir=f"old/{folder}", resume_from_checkpoint="old/trunk/checkpoint-2")
    assert manifests.damage(Path("old/trunk/checkpoint-2")) is None
    shutil.move("old", "new")
    if source == "deleted":
        shutil.rmtree("new/trunk")
    moved = {"output_dir": f"new/{folder}", "resume_from_checkpoint": "new/trunk/checkpoint-2"}
    assert beginnings(settings, **moved).steps == [8]
    assert beginnings(settings, **moved, num_train_epochs=3).steps == [12]


def test_what_a_named_resume_left_behind_is_not_continued_by_itself(settings):
    settings |= {"save_steps": 4}
    hf_clm.train(settings)
    killed(settings, 5, resume_from_checkpoint="out/checkpoint-4", learning_rate=5e-3)
    assert beginnings(settings, learning_rate=5e-3, resume_from_checkpoint=True).steps == [4]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("step", [5, 11])
def test_the_original_length_of_an_extended_run_is_still_finished(step, settings, capsys):
    settings |= {"save_steps": 2, "save_total_limit": 1}
    hf_clm.train(settings, max_steps=4)
    killed(settings, step, max_steps=20)
    before = contents("out")
    assert beginnings(settings, max_steps=4).steps == []
    assert "is finished" in capsys.readouterr().out
    assert contents("out") == before
    assert beginnings(settings, max_steps=20).steps == [step - 1]
    with pytest.raises(UserError, match="steps was 20 and is now 4"):
        hf_clm.train(settings, max_steps=4)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("change", [{"num_train_epochs": 4}, {"learning_rate": 0.1, "resume_from_checkpoint": True}])
def test_a_change_that_no_checkpoint_holds_can_be_taken_back(change, settings):
    hf_clm.train(settings, output_dir="whole")
    killed(settings, 8)
    killed(settings, 8, **change)
    assert beginnings(settings).steps == [6]
    assert distance("out", "whole") == 0


@pytest.mark.parametrize(("strategy", "remedy"), [("no", "trained again from step 0"), (None, "from checkpoint-4")])
def test_a_lost_final_model_is_explained(strategy, remedy, settings, capsys):
    hf_clm.train(settings, save_strategy=strategy, max_steps=4)
    Path("out/model.safetensors").unlink()
    hf_clm.train(settings, save_strategy=strategy, max_steps=4)
    warning = capsys.readouterr().err
    assert "model.safetensors is missing" in warning
    assert remedy in warning


def test_a_run_that_a_callback_ended_is_not_trained_further_after_a_kill_before_its_export(settings):
    class Ends(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 3

        def on_train_end(self, *_, **__):
            raise Killed

    with pytest.raises(Killed):
        hf_clm.train(settings, callbacks=[Ends()])
    assert hf_clm.train(settings).state.global_step == 3
    assert distance("out", "out/checkpoint-3") == 0
    assert hf_clm.train(settings, num_train_epochs=3).state.global_step == 18


def test_checkpoints_without_an_optimizer_do_not_push_out_the_one_with(settings):
    killed(settings, 5, save_steps=2)
    hf_clm.train(settings, save_steps=2, save_total_limit=1, save_only_model=True)
    assert kept() == [4, 12]


def test_a_users_on_save_finds_the_checkpoint(settings):
    seen = {}

    class Uploads(TrainerCallback):
        def on_save(self, args, state, control, **_):
            seen[state.global_step] = manifests.damage(Path(args.output_dir, f"checkpoint-{state.global_step}"))

    hf_clm.train(settings, save_steps=4, callbacks=[Uploads()])
    assert seen == dict.fromkeys([4, 6, 8, 12])


def test_a_step_that_is_saved_twice_is_never_without_its_checkpoint(settings, monkeypatch):
    class Notes(TrainerCallback):
        def on_save(self, args, state, control, **_):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "note.txt").write_text("mine")

    def move_files(staged, folder):
        if folder.name.startswith("checkpoint-"):
            assert any(manifests.damage(path) is None for path in Path("out").glob("checkpoint-*"))
        move(staged, folder)

    move = run_folder._move_files
    monkeypatch.setattr(run_folder, "_move_files", move_files)
    hf_clm.train(settings, save_steps=3, save_total_limit=1, eval_strategy="epoch", callbacks=[Notes()])
    assert manifests.damage(Path("out/checkpoint-12")) is None


def stock_checkpoint(base, **given):
    rows = [{"input_ids": row} for row in support.id_rows(50)]
    args = TrainingArguments("stock", max_steps=12, save_steps=3, use_cpu=True, **given)
    model = AutoModelForCausalLM.from_pretrained(base)
    trainer = Trainer(model, args, data_collator=hf_clm.ClmCollator(), train_dataset=rows)
    trainer.train()
    return trainer


def test_a_stock_checkpoint_goes_on_under_our_defaults_with_each_parameters_own_state(settings, base, capsys):
    stock = stock_checkpoint(base)
    names = {id(parameter): name for name, parameter in stock.model.named_parameters()}
    order = [names[id(parameter)] for group in stock.optimizer.param_groups for parameter in group["params"]]
    saved = torch.load("stock/checkpoint-3/optimizer.pt")["state"]
    found = {}

    class Looks(TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **_):
            found.update({name: optimizer.state[value]["exp_avg"].clone() for name, value in model.named_parameters()})

    trainer = hf_clm.train(settings, resume_from_checkpoint="stock/checkpoint-3", callbacks=[Looks()])
    torch.testing.assert_close(found, {name: saved[n]["exp_avg"] for n, name in enumerate(order)}, rtol=0, atol=0)
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.01
    assert "weight_decay was 0.0 and is now 0.01" in capsys.readouterr().out
    hf_clm.train(settings, output_dir="whole")
    assert support.logged("out", "train/learning_rate") == support.logged("whole", "train/learning_rate")[3:]


def test_a_trainer_on_its_own_finds_a_stock_trainers_last_checkpoint(base):
    rows = stock_checkpoint(base).train_dataset
    args = hf_clm.ClmTrainingArguments("stock", max_steps=13, use_cpu=True)
    seen = Beginnings()
    trainer = hf_clm.ClmTrainer(AutoModelForCausalLM.from_pretrained(base), args, train_dataset=rows, callbacks=[seen])
    trainer.train(resume_from_checkpoint=True)
    assert seen.steps == [12]


def test_a_stock_checkpoint_of_another_optimizer_is_refused(settings, base):
    stock_checkpoint(base, optim="sgd")
    with pytest.raises(UserError, match=r"another optimizer.*Pass the optim"):
        hf_clm.train(settings, resume_from_checkpoint="stock/checkpoint-3")
