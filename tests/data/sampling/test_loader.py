"""What the loader tells a data set, and what it hands on from its workers."""

import pytest

from hf_clm.data.sampling.loader import StepLoader, Workers
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.samples import Samples
from hf_clm.errors import UserError
from tests.data.sampling.corpora import corpus_of, numbered


def loader_of(collate, **options):
    samples = Samples(corpus_of(numbered([4] * 200)), Packing(4, packed=False))
    order = StepOrder(samples, global_batch=4, seed=0, strategy="random", drop_last=True)
    return StepLoader(samples, order, collate, micro_batch=2, accumulation=1, rank=1, ranks=2, **options)


def test_a_rank_announces_its_own_samples_some_steps_before_it_reads_them(monkeypatch):
    announced = []
    monkeypatch.setattr(Samples, "fetch_ahead", lambda _, indices: announced.extend(indices))
    loader = loader_of(list, steps_done=3)
    first_tokens = []
    for batch in loader:
        first_tokens += [sample["input_ids"][0] for sample in batch]
        assert len(announced) >= min(len(first_tokens) + 8 * 2, 47 * 2)
    assert first_tokens == [loader.dataset[index]["input_ids"][0] for index in announced]


def refusing(rows):
    raise UserError("one clear line")


@pytest.mark.slow
def test_a_workers_error_comes_without_its_traceback():
    with pytest.raises(UserError, match=r"^one clear line$"):
        next(iter(loader_of(refusing, workers=Workers(1))))
