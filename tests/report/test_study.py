"""Finding, ranking and comparing runs."""

import json
import os
from pathlib import Path

import pytest

from hf_clm.errors import UserError
from hf_clm.report.study import read_study
from hf_clm.system import sweep_record
from hf_clm.system.sweep_record import SweepRecord, Trial
from tests import support
from tests.report.folders import branch_of, logs_of, write_run


def study_of(*folders, **options):
    return read_study([Path(folder) for folder in folders or ["runs"]], **options)


def names(study):
    return [run.name for run in study.runs]


def test_runs_are_found_at_any_depth_and_nothing_else_is():
    for name in ("a", "a/cooldown", "rates/low/10", "rates/low/9", ".trash/old", "../elsewhere"):
        write_run(f"runs/{name}")
    support.write_jsonl("runs/other-tool/metrics.jsonl", [{"step": 1, "loss": 2.0}])
    Path("runs/other-tool/run.json").write_text('{"status": "finished", "format_version": "2", "identity": "me"}')
    Path("runs/data/run.json").mkdir(parents=True)
    os.mkfifo("runs/data/metrics.jsonl")
    Path("runs/linked").symlink_to("../elsewhere")
    Path("runs/latest").symlink_to("a")
    Path("runs/loop").symlink_to(".")
    Path("runs/itself").symlink_to("itself")
    Path("runs/dangling").symlink_to("nowhere")
    assert names(study_of()) == ["a", "a/cooldown", "linked", "rates/low/9", "rates/low/10"]
    assert names(study_of("runs/a")) == ["a", "cooldown"]
    assert names(study_of("runs/a", within_runs=False)) == ["a"]


def test_runs_of_one_name_are_told_apart_and_a_run_given_twice_counts_once():
    write_run("one/run"), write_run("two/run")
    assert names(study_of("one/run", "two/run", "two")) == ["one/run", "two/run"]


def test_a_run_that_cannot_be_read_hides_no_other():
    write_run("runs/good", logs_of([1.0]))
    write_run("runs/newer", logs_of([0.5]), format_version=2)
    good, newer = study_of().runs
    assert (good.name, newer.state) == ("good", "unreadable") and "Upgrade hf-clm" in newer.cause


@pytest.mark.parametrize("damage", ['{"optimizer_step": 3, "eval/lo', "\0" * 50, "[1]\n", '{"eval/loss": 0.1}\n'])
def test_a_damaged_last_line_is_passed_over(damage):
    with open(write_run("runs/a", logs_of([3.0, 2.0]), status="running") / "metrics.jsonl", "a") as file:
        file.write(damage)
    (entry,) = study_of().entries
    assert (entry.run.step, entry.score) == (2, (2.0, 2))


def test_runs_are_ranked_by_their_best_evaluation_after_the_baseline():
    write_run("runs/overfits", logs_of([1.0, 3.0, 2.0, 4.0], first_step=0))
    write_run("runs/steady", logs_of([1.0, 3.5, 2.7, 2.5], first_step=0))
    write_run("runs/diverges", logs_of([1.0, None, None], first_step=0))
    write_run("runs/failed", logs_of([1.5]), status="failed")
    found = [(entry.rank, entry.run.name, entry.score) for entry in study_of().entries]
    assert found == [
        (1, "overfits", (2, 2)),
        (2, "steady", (2.5, 3)),
        (3, "failed", (1.5, 1)),
        (None, "diverges", None),
    ]


def test_equal_scores_share_a_rank():
    for name, loss in zip("abcd", (1.0, 2.0, 2.0, 3.0), strict=True):
        write_run(f"runs/{name}", logs_of([loss]))
    assert [entry.rank for entry in study_of().entries] == [1, 2, 2, 4]


def test_an_early_evaluation_counts_though_only_the_recent_training_logs_are_read():
    write_run("runs/a", logs_of([1.0]) + logs_of([5.0] * 500, "train/loss", 2) + logs_of([2.0], first_step=501))
    assert study_of().entries[0].score == (1.0, 1)


def test_without_evaluations_the_last_training_loss_ranks_and_that_is_said():
    write_run("runs/lucky", logs_of([1.0, 3.0], "train/loss"))
    write_run("runs/better", logs_of([4.0, 2.0], "train/loss"))
    assert names(study_of()) == ["better", "lucky"] and "last train/loss" in study_of().remarks()[0]


def two_runs_with_a_task(**given):
    for name, loss, accuracy in (("fluent", 1.0, 0.2), ("clever", 2.0, 0.9)):
        log = {"optimizer_step": 1, "eval/loss": loss, "eval/my_quiz/acc": accuracy, "eval/my_quiz/examples": 10}
        write_run(f"runs/{name}", [log], given=given)


@pytest.mark.parametrize(
    ("given", "asked_for", "best"),
    [
        ({}, None, "fluent"),
        ({}, "eval/my_quiz/acc", "clever"),
        ({}, "my_quiz/acc", "clever"),
        ({"metric_for_best_model": "eval_my_quiz_acc"}, None, "clever"),
        ({"metric_for_best_model": "eval/my_quiz/acc", "greater_is_better": False}, None, "fluent"),
        ({"metric_for_best_model": "eval/my_quiz/acc"}, "loss", "fluent"),
    ],
)
def test_the_metric_and_its_direction(given, asked_for, best):
    two_runs_with_a_task(**given)
    assert names(study_of(metric=asked_for))[0] == best


def test_with_tasks_and_no_evaluation_data_a_task_ranks():
    for name, accuracy, examples in (("a", 0.2, 10), ("b", 0.9, 20)):
        log = {"optimizer_step": 1, "train/loss": 1.0, "eval/quiz/acc": accuracy, "eval/quiz/examples": examples}
        write_run(f"runs/{name}", [log])
    assert names(study_of()) == ["b", "a"] and study_of().unequal_conditions == ["number of examples"]


def test_a_metric_that_nobody_logged_is_refused():
    two_runs_with_a_task()
    with pytest.raises(UserError, match="Did you mean 'eval/my_quiz/acc'"):
        study_of(metric="eval/myquiz/acc")


def held_out(path, documents=5):
    return {"eval": {"sources": [{"name": "", "path": path, "documents": documents}]}}


@pytest.mark.parametrize(
    ("other", "metric", "unequal"),
    [
        ({"given": {"learning_rate": 1}, "ledger": held_out("/data/held.txt")}, "eval/loss", []),
        ({"ledger": held_out("other.txt")}, "eval/loss", ["evaluation data"]),
        ({"ledger": held_out("held.txt", documents=9)}, "eval/loss", ["evaluation data"]),
        ({"identity": {"block_size": 64}}, "eval/loss", ["block_size"]),
        ({"identity": {"tokenizer": "another"}}, "eval/loss", ["tokenizer"]),
        ({"identity": {"tokenizer": "another"}}, "eval/bits_per_byte", []),
        ({"identity": {"tokenizer": "another"}}, "eval/quiz/acc", []),
        ({"given": {"eval_tasks_num_fewshot": 5}}, "eval/quiz/acc", ["eval_tasks_num_fewshot"]),
        ({"identity": {"training data": "other"}}, "eval/loss", []),
        ({"identity": {"training data": "other"}}, "train/loss", ["training data"]),
    ],
)
def test_scores_that_measure_different_things_are_marked(other, metric, unequal):
    logs = [{"optimizer_step": 1, metric: 1.0, "eval/quiz/examples": 10}]
    write_run("runs/a", logs, ledger=held_out("held.txt"))
    write_run("runs/b", logs, **{"ledger": held_out("held.txt"), **other})
    study = study_of(metric=metric)
    assert study.unequal_conditions == unequal
    labels = [study.score_label(entry) for entry in study.entries]
    assert labels == (["1.0000 (a)", "1.0000 (b)"] if unequal else ["1.0000", "1.0000"])
    assert ("not comparable" in study.remarks()[-1]) == bool(unequal)


def test_the_settings_that_differ():
    def mixture(weight):
        return [{"path": "a.txt", "name": "code", "weight": weight}, {"path": "b.txt", "weight": 1 - weight}]

    one = {"run_name": "a", "seed": 1, "train_file": mixture(0.5), "lr_scheduler_kwargs": {"same": 1, "decay": 10}}
    two = {"run_name": "b", "seed": 1, "train_file": mixture(0.75), "lr_scheduler_kwargs": {"same": 1, "decay": 20}}
    write_run("runs/a", given={**one, "rate": 0.100001}, defaults={"derived": 1, "optim": "adamw"})
    write_run("runs/b", given={**two, "rate": 0.100002, "optim": "muon"}, defaults={"derived": 2, "newer_key": 1})
    assert study_of().setting_labels() == {
        "train_file": ["0.5 code + 0.5 b.txt", "0.75 code + 0.25 b.txt"],
        "lr_scheduler_kwargs.decay": ["10", "20"],
        "rate": ["0.100001", "0.100002"],
        "optim": ["adamw", "muon"],
    }


def test_a_sweeps_record_gives_the_metric_the_keys_and_the_trials_without_a_folder():
    states = ["finished", "pruned", "failed", "waiting", "started"]
    key = "train_file.code.weight"
    trials = [Trial(f"trial-{number}", {key: number}, state) for number, state in enumerate(states)]
    trials[2].error = "out of memory"
    for number, status in ((0, "finished"), (1, "finished"), (4, "paused")):
        given = {"train_file": [{"path": "code", "weight": number}]}
        write_run(f"runs/trial-{number}", logs_of([number], "eval/odd_loss"), given=given, status=status)
    sweep_record.write(Path("runs"), SweepRecord("eval/odd_loss", greater_is_better=True, keys=[key], trials=trials))
    found = [(entry.run.state, entry.run.cause, entry.settings) for entry in study_of().entries]
    assert found == [
        ("paused", None, {key: 4}),
        ("finished", None, {key: 0}),
        ("pruned", None, {key: 1}),
        ("failed", "out of memory", {key: 2}),
        ("waiting", None, {key: 3}),
    ]
    assert study_of("runs/trial-1").runs[0].state == "pruned"


def test_time_left_goes_by_the_recent_speed_and_counts_evaluations():
    logs = []
    for step in range(110, 510, 10):  # A branch, whose trunk had a smaller batch.
        speed = 1.0 if step in (110, 500) else 400.0
        logs.append({"optimizer_step": step, "train/tokens": 7 + 200 * (step - 100), "train/tokens_per_second": speed})
        if step % 100 == 0:
            logs.append({"optimizer_step": step, "eval/loss": 1.0, "eval/runtime": 25.0})
    write_run("runs/a", logs, status="paused", identity={"steps": 1500}, branch=branch_of(Path("trunk"), 100))
    write_run("runs/b", logs, status="failed", identity={"steps": 1500})
    paused, failed = study_of().runs
    assert (paused.tokens_per_second, paused.seconds_left) == (400, 1000 * 200 / 400 + 10 * 25)
    assert failed.seconds_left is None


def test_a_trunk_is_known_by_its_id_and_not_by_its_place():
    trunk = write_run("runs/trunk", logs_of([3.0]))
    write_run("runs/branch", branch=branch_of(trunk, 40), given={"branch_from": "/far/away"}, status="running")
    trunk.rename("runs/renamed")
    write_run("runs/trunk", tracker_id="a later run")
    study = study_of()
    assert names(study) == ["renamed", "branch", "trunk"] and study.runs[1].step == 40
    assert study.setting_labels() == {"branch_from": ["–", "renamed/checkpoint-40", "–"]}


def test_files_of_the_users_beside_a_trainers_log_do_no_harm():
    support.write_jsonl("runs/a/metrics.jsonl", logs_of([1.0]))
    for name, content in (("run", {"status": "finished"}), ("ledger", {"eval": 5}), ("args", [1, 2])):
        Path(f"runs/a/{name}.json").write_text(json.dumps(content))
    (entry,) = study_of().entries
    assert (entry.run.state, entry.score) == ("not recorded", (1.0, 1))
