"""Task files over local data, one of each kind, and the real lm_eval as the oracle for their scores."""

import random
from pathlib import Path

import yaml

from tests import support

_KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{start}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}, {"metric": "brier_score"}],
    },
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{start}}",
        "doc_to_target": "{{' ' + word}}",
        "target_delimiter": "",
    },
    "prose": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "{{start}}",
        "doc_to_target": "word",
        "generation_kwargs": {"until": ["cat", "."], "max_gen_toks": 6},
        "filter_list": [{"name": "first", "filter": [{"function": "take_first"}]}],
        "metric_list": [{"metric": "checksum", "aggregation": "mean", "higher_is_better": True}],
    },
}
# A tiny model never writes the right word, so this metric shows any change in what it does write.
_CODE = """
import zlib

def checksum(doc, results):
    return {"checksum": zlib.crc32((doc["start"] + results[0]).encode()) % 1000}
"""


def examples(count, seed):
    draw = random.Random(seed)
    rows = []
    for text in support.texts(count, seed):
        words = text.split()
        choices = [" ".join(draw.choices(support.WORDS, k=draw.randint(1, 3))) for _ in range(3)]
        start = " ".join(words[: draw.randint(1, 4)])
        rows.append({"text": text, "start": start, "word": words[4], "choices": choices, "answer": draw.randrange(3)})
    return rows


def write(kind, folder="tasks", name=None, rows=None, more="", **changes):
    """Returns the file's path. `more` is YAML to append."""
    name = name or kind
    data_files = {
        "test": support.write_jsonl(Path(folder, f"{name}.jsonl"), examples(7, seed=2) if rows is None else rows),
        "train": support.write_jsonl(Path(folder, "shots.jsonl"), examples(9, seed=3)),
    }
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": data_files}}
    config = {"task": name, **data, "test_split": "test", "fewshot_split": "train", **_KINDS[kind], **changes}
    if kind == "writing":
        Path(folder, "grading.py").write_text(_CODE)
        more += "process_results: !function grading.checksum\n"
    file = Path(folder, f"{name}.yaml")
    file.write_text(yaml.safe_dump(config) + more)
    return str(file)


def write_group(members, folder="tasks", name="both", metric="acc"):
    file = Path(folder, f"{name}.yaml")
    file.write_text(yaml.safe_dump({"group": name, "task": members, "aggregate_metric_list": [{"metric": metric}]}))
    return str(file)


def write_all(folder="tasks", **changes):
    """A task of each kind, and a group of two of them."""
    for kind in _KINDS:
        write(kind, folder, **changes)
    write_group(["choice", "last_word"], folder)
    return folder


def by_lm_eval(model, names=("both", "prose", "writing"), folder="tasks", **options):
    """The scores of a saved model, under the names of metrics.jsonl."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    results = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(model)},
        tasks=list(names),
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        device="cpu",
        bootstrap_iters=0,
        **options,
    )
    scores = {}
    for task, result in results["results"].items():
        for key, value in result.items():
            if "," in key and "_stderr" not in key:
                scores[f"eval/{task}/" + key.removesuffix(",none").replace(",", "_")] = value
    assert scores
    return scores


def task_scores(record):
    """Those among a line of metrics.jsonl."""
    return {key: value for key, value in record.items() if key.count("/") == 2 and not key.endswith("/examples")}


def logged_scores(folder):
    """The task scores of each evaluation."""
    records = [record for record in support.lines(folder) if any(key.endswith("/examples") for key in record)]
    return [task_scores(record) for record in records]
