"""The share of a device's peak speed that a run logs."""

import pytest

import hf_clm
from tests import support
from tests.support import logged

PEAK = 1e9
# Of the tiny Llama, whose head is its own: the embeddings, the head, the last norm, and two layers.
PARAMETERS = 2 * 97 * 32 + 32 + 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32)


@pytest.mark.parametrize(("freeze", "frozen"), [(None, 0), (["lm_head"], 97 * 32)])
def test_mfu_follows_the_length_of_each_logs_samples(freeze, frozen, settings, monkeypatch):
    support.give_the_cpu(monkeypatch, peak_flops=PEAK)
    rows = support.id_rows(16, shortest=5, longest=5) + support.id_rows(16, shortest=40, longest=40)
    settings |= {"train_file": support.write_jsonl("two-lengths.jsonl", rows), "train_sampling_strategy": "sequential"}

    hf_clm.train(settings, num_train_epochs=1, logging_steps=2, freeze=freeze)

    expected = []
    for speed, length in zip(logged("out", "train/tokens_per_second"), (5, 40), strict=True):
        flops_per_token = 6 * PARAMETERS - 2 * frozen + 12 * 2 * 32 * length
        expected.append(speed * flops_per_token / PEAK)
    assert logged("out", "train/mfu") == pytest.approx(expected)


def test_there_is_no_mfu_without_a_known_peak(settings):
    hf_clm.train(settings, max_steps=1)
    assert logged("out", "train/tokens_per_second") and not logged("out", "train/mfu")
