"""Which samples make up each step, however the step is shared out."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from hf_clm.data import ledger
from hf_clm.data.collator import Filler
from hf_clm.data.sampling.loader import StepLoader
from hf_clm.data.sampling.order import StepOrder
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.sampling.samples import Samples
from tests.data.sampling.corpora import DOCUMENT_LENGTHS, corpus_of, numbered

SMALL = st.integers(1, 3)


def steps_of(order, *, size, passes, ranks, epoch, done=0, by_length=False):
    """Each step's samples, by their first tokens. `size` is that of a micro-batch."""
    loaders = [
        StepLoader(
            order.dataset,
            order,
            list,
            size,
            passes,
            rank,
            ranks,
            epoch=epoch,
            steps_done=done,
            by_length=by_length,
        )
        for rank in range(ranks)
    ]
    micro_batches_by_rank = [list(loader) for loader in loaders]
    micro_batches_left = len(loaders[0]) - done * passes
    assert all(len(micro_batches) == micro_batches_left for micro_batches in micro_batches_by_rank)
    steps = []
    for start in range(0, micro_batches_left, passes):
        first_tokens = []
        for micro_batches in micro_batches_by_rank:
            for micro_batch in micro_batches[start : start + passes]:
                if not isinstance(micro_batch, Filler):  # which a rank gets that has no sample
                    first_tokens += [sample["input_ids"][0] for sample in micro_batch]
        steps.append(sorted(first_tokens))
    return steps


@given(
    lengths=DOCUMENT_LENGTHS,
    packed=st.booleans(),
    size=SMALL,
    passes=SMALL,
    ranks=SMALL,
    drop_last=st.booleans(),
    strategy=st.sampled_from(["random", "sequential", "group_by_length"]),
)
def test_steps_are_the_same_for_any_split_and_the_rest_is_in_the_ledger(
    lengths, packed, size, passes, ranks, drop_last, strategy
):
    samples = Samples(corpus_of(numbered(lengths * 9)), Packing(block_size=5, packed=packed))
    global_batch = size * passes * ranks
    order = StepOrder(samples, global_batch, seed=7, strategy=strategy, drop_last=drop_last)
    if not order.steps_per_epoch:
        return
    account = ledger.combine(train=[], evaluation=[])
    ledger.add_epochs(account, order, total_steps=2 * order.steps_per_epoch)
    split = {"size": size, "passes": passes, "ranks": ranks}
    for epoch in (0, 1):
        steps = steps_of(order, **split, epoch=epoch, by_length=True)
        assert steps
        assert steps == steps_of(order, size=global_batch, passes=1, ranks=1, epoch=epoch)
        if len(steps) > 1:
            assert steps[1:] == steps_of(order, **split, epoch=epoch, done=1)
        seen = Counter(first_token for step in steps for first_token in step)
        assert max(seen.values()) == 1
        left_over = [len(sample["input_ids"]) for sample in samples if sample["input_ids"][0] not in seen]
        assert len(left_over) == account["train"]["left_over_samples_per_epoch"]
        assert sum(left_over) == account["train"]["left_over_tokens_by_epoch"][epoch]


def test_each_epoch_and_seed_has_its_own_order():
    orders = set()
    for seed in (0, 1):
        order = StepOrder(range(50), global_batch=5, seed=seed)
        orders |= {tuple(order.between(epoch, 0, 50)) for epoch in (0, 1)}
    assert len(orders) == 4
