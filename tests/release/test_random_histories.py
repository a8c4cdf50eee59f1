"""Samples, ledgers, steps and checkpoints' records are a release's, however finely the arrays are built."""

import pytest

from hf_clm.data.sampling.corpus import Corpus
from tests.data.sampling.corpora import map_everything, with_cache
from tests.release import observe, random_histories

RELEASED = observe.read_json(observe.HERE / "facts-of-fe5df5d" / "random-runs.json")["histories"]
GROUPS = 8


@pytest.mark.slow_after_first
@pytest.mark.parametrize("group", range(GROUPS))
def test_trunks_and_their_branches(group, monkeypatch):
    if group:
        map_everything(monkeypatch, chunk=7 * group)
    for seed in range(group, len(RELEASED), GROUPS):
        assert random_histories.history(seed, lambda each: with_cache(Corpus.of_batches([each]))) == RELEASED[seed]
