"""Preparing small corpora, and comparing what a run makes of them with what it makes of their sources."""

import json
import shutil
from pathlib import Path

from hf_clm.commands import prepare
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
from tests import support


def prepared(settings, to="corpus"):
    Path("preparing.json").write_text(json.dumps(settings))
    assert prepare.command(["preparing.json", "--to", str(to)]) == 0
    return str(to)


def job_of(settings):
    return prepare_job(from_python(settings, {}, ()))


def samples_in(dataset):
    samples = [dataset[number] for number in range(len(dataset))]
    return [(each["input_ids"].tolist(), each.get("labels", each["input_ids"]).tolist()) for each in samples]


def facts_of(settings):
    """All of a run's data, but for the names of its files."""
    data = job_of(settings).data
    ledger = json.loads(json.dumps(data.ledger))
    for source in ledger["train"]["sources"] + ledger["eval"]["sources"]:
        del source["path"]
    evaluation = {name: samples_in(samples) for name, samples in data.evaluation.items()}
    return data.identity, samples_in(data.train), evaluation, ledger, data.trains_on_chats


def on_corpus(settings, corpus="corpus"):
    return settings | {key: corpus for key in ("train_file", "validation_file") if key in settings}


def moved_and_alone(corpus, *gone):
    """Move the corpus, and delete the cache and these files."""
    for path in gone:
        shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink()
    return shutil.move(corpus, "moved")


def chats(count, seed=0):
    texts = support.texts(2 * count, seed)
    return [
        {"messages": [{"role": "user", "content": question[:30]}, {"role": "assistant", "content": answer[:30]}]}
        for question, answer in zip(texts[::2], texts[1::2], strict=True)
    ]


def instructions(count):
    return [{"instruction": text[:20], "output": text[20:50] + "."} for text in support.texts(count)]


def text_rows(count, seed=0):
    return [{"text": text} for text in support.texts(count, seed)]
