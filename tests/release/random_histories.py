"""Random data, and a trunk on it with a chain of branches. It runs with the code of fe5df5d and with today's."""

import dataclasses
import hashlib
import json
import random
from functools import cache

import numpy as np

from hf_clm import ClmTrainingArguments
from hf_clm.config.recipe import Recipe
from hf_clm.data import ledger
from hf_clm.data.sampling import branching, survey
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.samples import Mixture, Samples, limited
from hf_clm.data.sampling.source_label import SourceLabel
from hf_clm.data.sampling.workload import TooFewSamples, describe_workload
from hf_clm.data.store.documents import Documents


@cache
def default_recipe():
    return Recipe.of(ClmTrainingArguments(use_cpu=True, max_steps=1000))


def random_documents(draw):
    numbers = np.random.RandomState(draw.randrange(1000))
    lengths = numbers.randint(2, draw.choice([4, 12, 40]), draw.choice([3, 30, 150]))
    ids = numbers.randint(1, 60_000, lengths.sum()).astype(np.uint16)
    labels = None
    if draw.random() < 0.5:
        labels = np.where(numbers.rand(len(ids)) < 0.7, -100, ids.astype(np.int32))
        labels[np.cumsum(lengths) - 1] = 1  # Each row has a target.
    return Documents(ids, lengths, np.zeros(len(lengths), bool), labels).with_checksums()


def random_packing(draw):
    packing = draw.choice([False, True, "whole"])
    return Packing(
        block_size=draw.choice([3, 8, 16, 50]),
        packed=packing is True,
        isolate_documents=draw.random() < 0.3,
        whole=packing == "whole",
        too_long=draw.choice(["split", "split", "truncate", "drop"]),
        like_trl=draw.random() < 0.2,
    )


CHOICES = {
    "sources": lambda draw: {number: draw.choice([1, 1, 5]) for number in draw.sample(range(3), draw.randint(1, 3))},
    "packing": random_packing,
    "limit": lambda draw: draw.choice([None, None, None, 25]),
    "micro_batch": lambda draw: draw.choice([1, 2, 5]),
    "data_seed": lambda draw: draw.randrange(3),
    "sampling_strategy": lambda draw: draw.choice(["random", "random", "sequential", "group_by_length"]),
    "drops_last_batch": lambda draw: draw.random() < 0.7,
    "shuffles_as_trainer": lambda draw: draw.random() < 0.2,
}


def observe_run(corpora, trunk, draw, *, sources, packing, limit, **settings):
    """What the run shows of its data, and its last checkpoint. None if it cannot train."""
    datasets = [Samples(corpora[n], packing, label=SourceLabel(f"s{n}", f"{n}.jsonl", f"c{n}")) for n in sources]
    datasets = limited(datasets, limit)
    if not all(map(len, datasets)):
        return None
    dataset = datasets[0] if len(datasets) == 1 else Mixture(datasets, list(sources.values()))
    recipe = dataclasses.replace(default_recipe(), **settings)
    try:
        workload = describe_workload(dataset, None, recipe)
    except TooFewSamples:
        return None
    if trunk:
        workload = branching.continued(workload, recipe, trunk)
    account = ledger.combine(train=[], evaluation=[])
    ledger.add_epochs(account, workload.order, workload.first_step + 2 * workload.order.steps_per_epoch)

    last_step = workload.first_step + draw.randint(1, min(150, 2 * workload.order.steps_per_epoch))
    steps = [workload.order.step(step).tolist() for step in range(workload.first_step, last_step)]
    state = {"tokens": 0}
    branching.record(state, workload, dataset, step=last_step)
    state = json.loads(json.dumps(state))
    is_joined = packing.packed and packing.keeps_tokens_in_place
    found = {
        "samples": [[{key: ids.tolist() for key, ids in row.items()} for row in each] for each in datasets],
        "surveys": [dataclasses.asdict(survey.survey(each)) for each in datasets],
        "across": [survey.rows_across_blocks(each) for each in datasets if is_joined],
        "workload": [workload.length, workload.typical_length, workload.isolated, workload.steps],
        "ledger": account["train"],
        "steps": steps,
        "state": state,
    }
    return found, branching.data_of_trunk(state, identity={}, step=last_step)


def history(seed, corpus_of):
    """For each run, a digest of each thing that it shows. `corpus_of` makes a corpus of `Documents`."""
    draw = random.Random(seed)
    corpora = [corpus_of(random_documents(draw)) for _ in range(3)]
    if draw.random() < 0.3:
        corpora = [corpus.hold_out(20)[0] for corpus in corpora]
    settings = {key: choose(draw) for key, choose in CHOICES.items()}
    trunk = None
    runs = []
    for _ in range(4):
        if observed := observe_run(corpora, trunk, draw, **settings):
            found, trunk = observed
            runs.append(" ".join(f"{key}:{digest(value)}" for key, value in found.items()))
        for key in draw.sample([*CHOICES, "packing", "sources"], draw.randint(1, 3)):
            settings[key] = CHOICES[key](draw)
    return runs


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:6]
