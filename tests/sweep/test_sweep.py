"""Whole sweeps, whose trials are forked from the test's own process."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

import hf_clm
from hf_clm.checkpoints import lock
from hf_clm.cli import main
from hf_clm.sweep import crew, training
from hf_clm.system import device, sweep_record
from tests import support
from tests.callbacks.test_wandb_logging import offline_starts
from tests.evaluation import task_files
from tests.sweep.sweeps import states, sweep, trials
from tests.test_docs import blocks

pytestmark = pytest.mark.slow
RATES = {"learning_rate": [1e-2, 1e-5]}


@pytest.fixture
def settings(settings):
    return {**support.without(settings, "num_train_epochs"), "max_steps": 4, "output_dir": "out"}


def before_each_trial(monkeypatch, action):
    """`action` gets the trial's settings, in the trial's own process."""
    prepare_job = training.prepare_job

    def act_and_prepare(settings, objects, **options):
        action(settings)
        return prepare_job(settings, objects, **options)

    if not crew._may_fork():
        pytest.skip("only a forked trial inherits the test's changes")
    monkeypatch.setattr(training, "prepare_job", act_and_prepare)


def error_of(capsys):
    return capsys.readouterr().err.partition("hf-clm: error: ")[2]


def test_a_grid_trains_ordinary_runs_and_ends_with_a_table_the_best_settings_and_a_report(
    settings, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "optuna", None)
    sweep(settings, {"learning_rate": [1e-5, 1e-2, 1e-3]}, token="hf_secret")

    output = capsys.readouterr().out
    assert re.findall(r"^(\d) +(trial-\d) +finished", output, re.MULTILINE) == [
        ("1", "trial-2"),
        ("2", "trial-3"),
        ("3", "trial-1"),
    ]
    assert all(f"trial-{number}" in Path("out/report.html").read_text() for number in (1, 2, 3))
    assert "Finished" in Path("out/trial-1.log").read_text()
    assert not any(b"hf_secret" in content for content, _ in support.contents("out").values())
    assert support.read("out", sweep_record.FILE)["format_version"] == 1

    hf_clm.train(settings, learning_rate=1e-2, output_dir="alone")
    assert support.distance("alone", "out/trial-2") == 0
    before = support.contents("out")
    assert main(["train", "out/best.json"]) == 0
    (again,) = Path("runs").iterdir()
    assert support.distance("alone", again) == 0 and support.contents("out") == before


def test_the_trials_share_one_tokenization_also_under_overwrite_cache(text_settings):
    sweep(text_settings, RATES, cache_dir="cache", overwrite_cache=True, max_steps=2, sweep_parallel=2)
    parts = list(Path("cache").rglob("*.arrow"))
    assert len(parts) == 2  # of the training and the evaluation data
    first_start = min(path.stat().st_mtime_ns for path in Path("out").glob("trial-*/args.json"))
    assert all(part.stat().st_mtime_ns < first_start for part in parts)
    assert not any("Preparing" in log.read_text() for log in Path("out").glob("*.log"))


@pytest.mark.parametrize(
    ("swept", "more", "error"),
    [
        ({"block_size": [8, 4096]}, {}, "preparing the trial with block_size 4096: block_size"),
        ({"lr_scheduler_type": ["linear", "warmup_stable_decay"]}, {}, "lr_scheduler_type warmup_stable_decay"),
        ({"block_size": {"min": 8, "max": 4096}}, {}, "the trial with block_size 4096"),
        ({"branch_from": ["nowhere/checkpoint-2"]}, {}, "nowhere/checkpoint-2"),
        ({"metric_for_best_model": ["loss", "accuracy"]}, {}, "would not be ranked alike"),
        (RATES, {"output_dir": "rows.jsonl/out"}, "rows.jsonl is a file"),
        (RATES, {"metric_for_best_model": "bleu"}, "'bleu' is never computed"),
        (RATES, {"validation_file": None, "logging_steps": 9}, "there would be no score"),
    ],
)
def test_a_mistake_in_any_trial_is_found_before_the_first_starts(swept, more, error, settings, capsys):
    sweep(settings, swept, status=2, **more)
    assert error in error_of(capsys)
    assert not Path("out").exists()


def test_check_trains_nothing_and_notes_a_key_that_changes_nothing(settings, capfd):
    sweep(settings, {"num_train_epochs": [1, 2]}, "--check")
    output = capfd.readouterr().out
    assert "a grid of 2" in output and "num_train_epochs 2.0 have the same model, data, length" in output
    assert not Path("out").exists()


def test_the_score_and_its_direction_are_those_of_the_best_model(settings):
    held = {"near": settings["validation_file"], "far": support.write_jsonl("far.jsonl", support.id_rows(5, seed=2))}
    sweep(settings, RATES, validation_file=held, metric_for_best_model="far_accuracy")
    record = sweep_record.read(Path("out"))
    assert (record.metric, record.greater_is_better) == ("eval/far/accuracy", True)
    assert support.read("out", "best.json")["learning_rate"] == 1e-2

    before = support.contents("out/trial-1")
    sweep(settings, RATES, validation_file=held, metric_for_best_model="loss", greater_is_better=True)
    assert support.read("out", "best.json")["learning_rate"] == 1e-5
    assert support.contents("out/trial-1") == before


def test_a_tasks_score_ranks_in_the_tasks_own_direction(text_settings, capsys):
    settings = {**support.without(text_settings, "validation_file"), "eval_tasks": [task_files.write("prose")]}
    sweep(settings, RATES, status=2)
    assert "Set metric_for_best_model to one of prose/" in error_of(capsys)
    sweep(settings, RATES, metric_for_best_model="eval/prose/word_perplexity", max_steps=4)
    record = sweep_record.read(Path("out"))
    assert (record.metric, record.greater_is_better) == ("eval/prose/word_perplexity", False)
    assert support.logged("out/trial-1", record.metric) < support.logged("out/trial-2", record.metric)
    assert support.read("out", "best.json")["learning_rate"] == 1e-2


def test_without_evaluation_the_training_loss_ranks(settings, capfd):
    sweep(support.without(settings, "validation_file"), RATES)
    assert "the last train/loss ranks the trials" in capfd.readouterr().err
    assert support.read("out", "best.json")["learning_rate"] == 1e-2


def test_a_failed_trial_does_not_end_the_sweep_and_is_tried_again_only_when_asked(settings, monkeypatch, capsys):
    def fail_at_the_high_rate(trial):
        if trial.get("learning_rate") == 1e-2 and not Path("mended").exists():
            raise ZeroDivisionError("a fault")

    before_each_trial(monkeypatch, fail_at_the_high_rate)
    sweep(settings, RATES)
    assert [(trial.state, trial.error) for trial in trials()] == [
        ("failed", "ZeroDivisionError: a fault"),
        ("finished", None),
    ]
    assert "Its log is out/trial-1.log" in capsys.readouterr().err
    assert support.read("out", "best.json")["learning_rate"] == 1e-5

    Path("mended").touch()
    sweep(settings, RATES)
    assert states() == ["failed", "finished"]
    sweep(settings, RATES, "--retry_failed")
    assert states() == ["finished", "finished"] and support.read("out", "best.json")["learning_rate"] == 1e-2
    log = Path("out/trial-1.log").read_text()
    assert "Traceback" in log and "Finished" in log


def test_if_all_trials_fail_so_does_the_sweep_and_other_settings_try_them_again(settings, monkeypatch, capsys):
    before_each_trial(monkeypatch, lambda trial: trial.get("seed") == 42 and os._exit(7))
    sweep(settings, RATES, status=1)
    assert "no trial has finished" in error_of(capsys) and not Path("out/best.json").exists()
    assert [trial.error for trial in trials()] == ["it ended with exit status 7"] * 2
    sweep(settings, RATES, seed=1)
    assert states() == ["finished", "finished"]


def test_a_widened_grid_trains_only_what_is_new(settings, capsys):
    sweep(settings, {"learning_rate": [1e-2]})
    before = support.contents("out/trial-1")
    sweep(settings, {"learning_rate": ["1e-3", "1e-2"]}, logging_steps=2)
    # A key that all shared is swept now, and one that was swept is shared.
    sweep(settings, {"max_grad_norm": [0.3, 1.0]}, learning_rate=1e-2)
    assert [trial.values for trial in trials()] == [
        {"learning_rate": 1e-2, "max_grad_norm": 0.3},
        {"learning_rate": 1e-3, "max_grad_norm": 0.3},
        {"learning_rate": 1e-2, "max_grad_norm": 1.0},
    ]
    assert support.contents("out/trial-1") == before
    assert "3 runs: 3 finished" in capsys.readouterr().out

    shutil.rmtree("out/trial-3")
    sweep(settings, {"max_grad_norm": [0.3, 1.0]}, learning_rate=1e-2)
    assert states() == ["finished"] * 3 and Path("out/trial-3/model.safetensors").exists()


def test_a_changed_setting_or_file_that_would_spoil_the_comparison_is_refused(settings, capsys):
    sweep(settings, {"learning_rate": [1e-2]})
    shutil.rmtree("out/trial-1/checkpoint-4")
    Path("out/trial-1/model.safetensors").unlink()
    before = support.contents("out")
    del before[Path("out/_lock")]

    def refusal(**changes):
        sweep(settings, RATES, status=2, **changes)
        assert before.items() <= support.contents("out").items() and not Path("out/trial-2").exists()
        return error_of(capsys)

    assert "out/trial-1 was trained with other settings" in refusal(weight_decay=0.1)
    assert "steps was 4 and is now 6" in refusal(max_steps=6)
    assert "max_eval_samples was null and is now 3" in refusal(max_eval_samples=3)
    support.write_jsonl(settings["validation_file"], support.id_rows(3))
    assert "the evaluation data had" in refusal()
    support.write_jsonl(settings["train_file"], support.id_rows(50, seed=5))
    assert "training data" in refusal()


def test_the_users_files_in_the_folder_stay_as_they_are(settings, capsys):
    Path("out/trial-1").mkdir(parents=True)
    for name in ("notes.txt", "sweep.json", "trial-1/mine.txt", "trial-2.log"):
        Path("out", name).write_text("mine")
    for name in ("best.json", "report.html", "run.json"):
        Path("out", name).write_text("mine")
        before = support.contents("out")
        sweep(settings, RATES, status=2)
        assert "output_dir" in error_of(capsys) and support.contents("out") == before
        Path("out", name).unlink()

    before = support.contents("out")
    sweep(settings, {"learning_rate": [1e-5]})
    assert [trial.name for trial in trials()] == ["trial-3"]
    Path("out/best.json").write_text("edited")
    sweep(settings, RATES)
    assert "best.json has been edited" in capsys.readouterr().err and Path("out/best.json").read_text() == "edited"
    assert before.items() <= support.contents("out").items()


def test_a_sweeps_folder_may_lie_in_its_datas_folder(settings):
    support.write_jsonl("data/rows.jsonl", support.id_rows(50))
    for _ in range(2):
        sweep(settings, {"seed": [1]}, train_file="data", output_dir="data/out")


def test_a_folder_in_use_and_a_damaged_or_newer_record_are_refused(settings, monkeypatch, capsys):
    monkeypatch.setattr(lock, "_TIMEOUT_SECONDS", 0)
    with lock.locked(Path("out")):
        sweep(settings, RATES, status=2)
    assert "out is in use" in error_of(capsys)
    for text, error in [("{", "not a whole record"), ("[]", "not a whole record"), ('{"format_version": 2}', "newer")]:
        Path("out", sweep_record.FILE).write_text(text)
        sweep(settings, RATES, status=2)
        assert error in error_of(capsys)
    monkeypatch.setenv("LOCAL_RANK", "0")
    sweep(settings, RATES, status=2)
    assert "Run it without a launcher" in error_of(capsys)


def test_trials_spread_over_the_visible_gpus(settings, monkeypatch):
    """The GPUs are made up, so the trials train on the CPU. The first two meet, and so run at the same time."""

    def note_gpu_and_meet(trial):
        Path(f"seed-{trial.get('seed')}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        while not (Path("seed-1").exists() and Path("seed-2").exists()):
            time.sleep(0.01)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.setattr(device, "accelerator_count", lambda: 2)
    before_each_trial(monkeypatch, note_gpu_and_meet)
    used_here = []  # The sweep's own process would keep a share of a GPU's memory for as long as it runs.
    monkeypatch.setattr(device, "describe", lambda place: used_here.append(place) or device.cpu())
    sweep(support.without(settings, "use_cpu"), {"seed": [1, 2, 3]}, max_steps=1)
    first, second, third = (Path(f"seed-{seed}").read_text() for seed in (1, 2, 3))
    assert (first, second) == ("5", "3") and third in ("5", "3") and not used_here


def test_trials_in_new_interpreters_as_on_a_gpu(settings, monkeypatch, capfd):
    forks = iter([False, crew._may_fork()])  # for the trial's process, and then for the one that checks
    monkeypatch.setattr(crew, "_may_fork", lambda: next(forks))
    sweep(settings, {"learning_rate": [1e-2]})
    assert "leaked" not in capfd.readouterr().err + Path("out/trial-1.log").read_text()
    hf_clm.train(settings, learning_rate=1e-2, output_dir="alone")
    assert support.distance("alone", "out/trial-1") == 0


def test_a_sweep_from_a_process_that_has_computed_on_several_threads(settings):
    source = "torch.set_num_threads(2)\ntorch.ones(1000, 1000).exp()\n"
    source += "sys.exit(hf_clm.cli.main(['sweep', sys.argv[1], '--sweep.seed', '1', '--max_steps', '1']))"
    support.forked(settings, target=support.script(source))
    assert states() == ["finished"]


def test_branches_from_several_checkpoints(settings):
    trunk = {**settings, "lr_scheduler_type": "constant", "max_steps": 6}
    hf_clm.train(trunk, output_dir="trunk", save_steps=2)
    before = support.contents("trunk")
    sweep(trunk, {"branch_from": ["trunk/checkpoint-2", "trunk/checkpoint-4"]})
    assert [support.logged(f"out/trial-{number}", "optimizer_step")[0] for number in (1, 2)] == [3, 5]
    assert support.distance("trunk", "out/trial-1") == 0 and support.contents("trunk") == before
    shutil.rmtree("trunk")
    sweep(trunk, {"branch_from": ["trunk/checkpoint-2", "trunk/checkpoint-4"]})


def test_optuna_chooses_the_trials_and_a_larger_count_adds_to_them(settings):
    swept = {"learning_rate": {"min": 1e-4, "max": 1e-2, "log": True}, "weight_decay": [0.0, 0.1]}
    sweep(settings, swept, sweep_trials=1, max_steps=1)
    before = support.contents("out/trial-1")
    sweep(settings, swept, sweep_trials=2, max_steps=1)
    assert states() == ["finished"] * 2 and support.contents("out/trial-1") == before
    rates = [support.read(f"out/{trial.name}", "args.json")["learning_rate"] for trial in trials()]
    assert rates == [trial.values["learning_rate"] for trial in trials()] and len(set(rates)) == 2


def test_values_that_optuna_chose_and_that_do_not_go_together_fail_alone(settings, capsys):
    sweep(settings, {"global_batch_size": {"min": 2, "max": 4}}, max_steps=1)
    assert "1 trial failed. To try again" in capsys.readouterr().out
    assert {trial.values["global_batch_size"]: trial.state for trial in trials()} == {
        2: "finished",
        3: "failed",
        4: "finished",
    }


def test_a_bad_trial_is_pruned_at_an_evaluation_and_a_good_one_is_not_on_two_ranks(settings):
    pruning = {**settings, "sweep_pruning": True, "eval_steps": 2}
    sweep(pruning, {"learning_rate": [1e-3, 2e-3, 3e-3]})
    swept = {"learning_rate": [1e-3, 2e-3, 3e-3, 1e-6, 1e-2]}
    support.forked({**pruning, "sweep": swept, "sweep_processes": 2}, target=("-m", "hf_clm", "sweep"))
    assert states() == ["finished"] * 3 + ["pruned", "finished"]
    assert support.logged("out/trial-4", "optimizer_step")[-1] == 2
    assert support.read("out/trial-5/checkpoint-4", "manifest.json")["processes"] == 2
    hf_clm.train(settings, learning_rate=1e-2, output_dir="alone")
    assert support.distance("alone", "out/trial-5") < 1e-5


def test_a_sweep_on_fsdp2_gives_a_command_with_a_launcher_also_for_one_process(settings):
    sharded = {**settings, "sweep": {"seed": [1]}, "fsdp": True, "max_steps": 1}
    output = support.forked(sharded, target=("-m", "hf_clm", "sweep"))
    assert "torchrun --nproc_per_node 1 -m hf_clm.run out/best.json" in output


def test_each_trial_has_a_wandb_run_of_its_own(settings):
    environment = {"WANDB_MODE": "offline", "WANDB_RUN_ID": "shared", "WANDB_NAME": "shared"}
    support.forked({**settings, "sweep": RATES, "project": "p"}, target=("-m", "hf_clm", "sweep"), **environment)
    runs = [start.run for start in offline_starts()]
    assert [(run.display_name, run.run_group) for run in runs] == [("trial-1", "out"), ("trial-2", "out")]
    assert runs[0].run_id != runs[1].run_id


def test_the_pages_sweep_files_are_valid(text_base):
    shutil.copytree(text_base, "distilbert/distilgpt2")
    for name in ("notes.txt", "held.txt"):
        Path(name).write_text("\n".join(support.texts(80, seed=len(name))))
    (_, first), *others = blocks(support.ROOT / "docs/sweeps.md", "yml")
    shared = first[: first.index("sweep:")]
    for text in [first, *(shared + text for _, text in others if "sweep:" in text)]:
        Path("page.yaml").write_text(text)
        assert main(["sweep", "page.yaml", "--check"]) == 0, text
