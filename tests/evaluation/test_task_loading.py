"""What eval_tasks may name, and the one error for each thing that it may not."""

import importlib.util
from pathlib import Path

import pytest
import yaml
from huggingface_hub.errors import LocalEntryNotFoundError
from lm_eval.tasks import TaskManager

import hf_clm
from hf_clm.cli import main
from hf_clm.config.recipe import Recipe
from hf_clm.config.settings import from_command_line
from hf_clm.errors import UserError
from hf_clm.evaluation.tasks import finding
from hf_clm.evaluation.tasks.tasks import load_tasks
from tests import support
from tests.evaluation.task_files import examples, write, write_all, write_group


@pytest.fixture(autouse=True)
def _few_built_in_tasks(monkeypatch):
    """lm_eval's own need the network, and seconds to list. These take their place."""

    def built_in_tasks():
        write("choice", "built-in", name="quiz_easy", tag="quizzes")
        write("choice", "built-in", name="quiz_hard", tag="quizzes")
        return TaskManager(include_path="built-in", include_defaults=False)

    monkeypatch.setattr(finding, "_built_in_tasks", built_in_tasks)


def loaded(*entries, **options):
    args = hf_clm.ClmTrainingArguments("out", use_cpu=True, eval_tasks=list(entries), **options)
    return load_tasks(args, Recipe.of(args))


@pytest.mark.parametrize("entries", [["quiz_easy", "quiz_hard"], ["quiz_easy,quiz_hard"], ["quiz_*"], ["quizzes"]])
def test_names_patterns_and_tags(entries):
    Path("quiz_easy").mkdir()  # as a run's folder may be named
    assert loaded(*entries).examples == {"quiz_easy": 7, "quiz_hard": 7}


def test_a_group_finds_its_members_beside_it_among_the_built_in_ones_and_within_itself():
    write("choice")
    write("prose")  # Nothing names this one,
    Path("tasks/broken.yaml").write_text("a: [")  # or this.
    inline = {**yaml.safe_load(Path("tasks/choice.yaml").read_text()), "task": "again"}
    tasks = loaded(write_group(["choice", {"task": "quiz_easy", "num_fewshot": 1}, inline]))
    assert tasks.examples == {"choice": 7, "quiz_easy": 7, "both::again": 7, "both": 21}


def test_task_files_alone_never_list_the_built_in_tasks():
    write_all()
    Path("tasks/_common.yaml").write_text("test_split: test")
    assert set(loaded("tasks").examples) == {"both", "choice", "last_word", "prose", "writing"}
    assert not Path("built-in").exists()


def test_a_task_that_takes_no_shots_says_so(capsys):
    tasks = loaded(write("last_word", num_fewshot=0), eval_tasks_num_fewshot=3)
    assert "eval_tasks_num_fewshot has no effect on last_word" in capsys.readouterr().out
    assert [request.arguments[0] for request in tasks.requests] == [row["start"] for row in examples(7, seed=2)]


def test_on_a_command_line_task_files_are_told_from_the_settings_file(text_base):
    Path("run.yaml").write_text(f"model_name_or_path: {text_base}\ndo_eval: true\n")
    files = [write("prose"), write("writing"), write_group(["choice"])]
    settings = from_command_line(["--eval_tasks", *files, "run.yaml"])
    assert settings.get("eval_tasks") == files and settings.get("do_eval")


def text_file(name, text):
    Path(name).write_text(text)
    return name


def with_second_row(kind, **changes):
    rows = examples(3, seed=2)
    rows[1] |= changes
    return write(kind, rows=rows)


def without_data():
    file = write("choice")
    Path("tasks/choice.jsonl").unlink()
    return [file]


def in_a_folder_with_a_broken_file():
    write("choice")
    text_file("tasks/typo.yaml", "task: a\nb: [")
    return ["tasks"]


def failing_in_its_metric():
    file = write("writing")
    text_file("tasks/grading.py", "def checksum(doc, results):\n    return 1 / 0")
    return [file]


BAD_TASKS = {
    "'quiz_esy' is neither.*Did you mean 'quiz_easy'": lambda: ["quiz_esy"],
    "missing.yaml does not exist": lambda: ["missing.yaml"],
    "empty.yaml defines no task": lambda: [text_file("empty.yaml", "a: 1")],
    "cannot read tasks/typo.yaml.*line 3": in_a_folder_with_a_broken_file,
    r"cannot load choice \(tasks/choice.yaml\).*choice.jsonl": without_data,
    "cannot load choice.*'nonsense' is undefined": lambda: [write("choice", doc_to_text="{{nonsense}}")],
    "cannot load choice.*doc_to_txt": lambda: [write("choice", doc_to_txt="start")],
    "cannot load choice.*no_module": lambda: [write("choice", more="process_docs: !function no_module.f\n")],
    "cannot score writing.*ZeroDivisionError": failing_in_its_metric,
    "cannot score choice.*larger than population": lambda: [write("choice", num_fewshot=20)],
    r"choice \(tasks/choice.yaml\) names no data": lambda: [write("choice", dataset_path=None)],
    "in 7 of 7 examples of choice, the answer is neither": lambda: [write("choice", doc_to_target="{{start}}?")],
    "choice .* has no doc_to_text": lambda: [write("choice", doc_to_text=None)],
    "writing is marked as unsafe": lambda: [write("writing", unsafe_code=True)],
    "holds 'nowhere', which is neither": lambda: [write("choice"), write_group(["choice", "nowhere"])],
    "the group both .* holds itself": lambda: [write("choice"), write_group(["choice", "both"])],
    "both define choice": lambda: [write("choice"), write("choice", "more")],
    "choice is in both": lambda: [write("choice"), write_group(["choice"]), write_group(["choice"], name="again")],
    "generates up to 256 tokens.*has 64": lambda: [write("writing", generation_kwargs={"until": ["."]})],
    "'temprature' in its generation_kwargs": lambda: [write("writing", generation_kwargs={"temprature": 1})],
    "example 2: its prompt is blank": lambda: [with_second_row("choice", start="  ")],
    "example 2: its prompt is empty": lambda: [with_second_row("writing", start="")],
    "example 2: its answer exceeds": lambda: [with_second_row("last_word", word="cat " * 70)],
}


@pytest.mark.parametrize("message", BAD_TASKS)
def test_a_bad_task_is_one_error_before_the_data_is_tokenized(message, text_settings):
    with pytest.raises(UserError, match=f"^eval_tasks.*{message}"):
        hf_clm.train(text_settings, eval_tasks=BAD_TASKS[message](), cache_dir="cache")
    assert not Path("out").exists() and not list(Path("cache").rglob("*.arrow"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval_strategy": "no"}, "turns evaluation off"),
        ({"metric_for_best_model": "eval/choice/f1"}, "never computed. Choose from eval/choice/acc, "),
        ({"metric_for_best_model": "eval/choise/acc"}, "never computed. Choose from loss, .*choice/acc"),
        ({"validation_file": None, "early_stopping_patience": 1}, "set metric_for_best_model to one of choice/acc"),
        ({"validation_file": {"choice": "held.jsonl"}}, "a task and an evaluation set are both named choice"),
    ],
)
def test_settings_that_do_not_go_with_the_tasks(changes, message, text_settings):
    with pytest.raises(UserError, match=message):
        hf_clm.train({**text_settings, **changes}, eval_tasks=[write("choice")])
    assert not Path("out").exists()


@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "the hub refuses"])
def test_data_that_cannot_be_downloaded_is_blamed_on_the_network(is_offline, monkeypatch):
    def refuse(*_, **__):
        raise LocalEntryNotFoundError("cannot find the requested files")

    if not is_offline:
        monkeypatch.setattr("huggingface_hub.HfApi.hf_hub_download", refuse)
        monkeypatch.setattr("datasets.load._raise_if_offline_mode_is_enabled", lambda: None)
    with pytest.raises(UserError, match=r"cannot load choice.*once with the network"):
        loaded(write("choice", dataset_path="someone/questions", dataset_kwargs={}))


@pytest.mark.parametrize("answer", [3, -1])
def test_some_answers_that_are_no_choice_get_a_warning(answer, capsys):
    rows = examples(3, seed=2)
    rows[1]["answer"] = answer
    loaded(write("choice", rows=rows, metric_list=[{"metric": "acc"}]))
    errors = capsys.readouterr().err
    assert "in 1 of 3 examples of choice, the answer is neither" in errors
    assert f"Example 2 has {answer}." in errors


def test_a_mistyped_column_gets_a_warning(capsys):
    loaded(write("last_word", doc_to_text="strat"))
    assert "its doc_to_text is that very word in every example. Did you mean 'start'?" in capsys.readouterr().err


def test_a_task_may_get_its_data_from_a_file_that_it_includes():
    write("choice")
    assert loaded(text_file("tasks/again.yaml", "include: choice.yaml\ntask: again")).examples == {"again": 7}


def test_a_metric_without_a_direction_needs_one_from_the_user(text_settings):
    file = write("writing", metric_list=[])
    with pytest.raises(UserError, match="Set greater_is_better"):
        hf_clm.train(text_settings, eval_tasks=[file], metric_for_best_model="writing/checksum_first")


def test_tasks_need_a_tokenizer(settings):
    with pytest.raises(UserError, match="eval_tasks needs a tokenizer"):
        hf_clm.train(settings, eval_tasks=[write("choice")])


def test_check_finds_a_bad_task_and_counts_the_prompts_that_are_cut(text_base, capsys):
    data = support.write_jsonl("texts.jsonl", [{"text": text} for text in support.texts(40)])
    command = ["check", "--model_name_or_path", text_base, "--train_file", data, "--use_cpu", "--eval_tasks"]
    assert main([*command, *without_data()]) == 2
    assert "cannot load choice" in capsys.readouterr().err
    assert main([*command, with_second_row("choice", start="cat " * 70)]) == 0
    assert "choice: 1 of 3 examples exceed the model's context of 64 tokens" in capsys.readouterr().out


def test_the_extra_is_named_if_it_is_missing(text_settings, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "lm_eval" else find_spec(name))
    with pytest.raises(UserError, match=r"pip install 'hf-clm\[tasks\]'"):
        hf_clm.train(text_settings, eval_tasks=["quiz_easy"])


@pytest.mark.slow
def test_a_run_without_tasks_does_not_import_lm_eval(settings):
    source = "hf_clm.train(settings, max_steps=1)\nassert 'lm_eval' not in sys.modules"
    assert "Finished" in support.forked(settings, target=support.script(source))
