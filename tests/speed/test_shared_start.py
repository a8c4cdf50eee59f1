"""Documents that begin alike compute their start once, and get the gradients that they would get apart."""

import dataclasses

import pytest
import torch

import hf_clm
from hf_clm.speed.speed_ups import shared_start
from hf_clm.speed.tuning import tune
from tests import support
from tests.speed.faults import RAGGED, arguments, ill_conditioned

LABEL = "a shared start computed once"
START = [5, 9, 4, 8, 11, 6]
PROMPT_LENGTH = len(START) + 1
IGNORED = -100


def chats(masked=PROMPT_LENGTH, starts=(START,) * 4):
    """The first `masked` tokens of each are no targets."""
    endings = support.id_rows(len(starts), shortest=4, longest=15)
    rows = [[*start, 20 + index, *ending] for index, (start, ending) in enumerate(zip(starts, endings, strict=True))]
    return [{"input_ids": ids, "labels": [IGNORED] * masked + ids[masked:]} for ids in rows]


def in_one_sample(rows):
    joined = {key: [value for row in rows for value in row[key]] for key in ("input_ids", "labels")}
    return [{**joined, "position_ids": [place for row in rows for place in range(len(row["input_ids"]))]}]


def tuned(model, rows):
    return tune(model, arguments("fp32"), dataclasses.replace(RAGGED, dataset=rows))


def gradients_apart(model, rows):
    for row in rows:
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum").backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return gradients


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_start_is_computed_once_up_to_the_first_difference_or_target(kind):
    model = ill_conditioned(kind)
    tuning = tuned(model, chats())
    assert LABEL in tuning.labels
    one_differs = chats(starts=[START, START, [*START[:4], 3, 3], START])
    without_targets = {"input_ids": [7, 7, 7], "labels": [IGNORED] * 3}
    cases = [
        (chats(), 6),
        (chats(masked=4), 3),
        (chats(masked=0), 0),
        (one_differs, 4),
        (chats(starts=[START, [3, *START]]), 0),
    ]
    for rows, shared in cases:
        wanted = gradients_apart(model, rows)
        for samples in (rows, in_one_sample(rows), [without_targets, *rows]):
            batch = tuning.objective.arrange(hf_clm.ClmCollator()(samples))
            assert batch.length == sum(len(row["input_ids"]) - 1 for row in rows) - shared * (len(rows) - 1)
            with tuning.objective.active(batch.maskless):
                tuning.objective.loss(model, batch).backward()
            for parameter, gradient in zip(model.parameters(), wanted, strict=True):
                assert (parameter.grad - gradient).norm() <= 1e-3 * gradient.norm()
            model.zero_grad()


def test_data_without_a_shared_start_does_not_plan_on_one():
    assert LABEL not in tuned(support.tiny_model("llama"), chats(masked=0)).labels


def test_random_draws_keep_each_start_apart():
    assert LABEL not in tuned(support.tiny_model("gpt2", attn_pdrop=0.1), chats()).labels
    with_noise = arguments("fp32", neftune_noise_alpha=5)
    assert (
        LABEL not in tune(support.tiny_model("llama"), with_noise, dataclasses.replace(RAGGED, dataset=chats())).labels
    )


def test_a_start_that_gives_no_gradient_back_is_noticed(monkeypatch, capsys):
    in_slots = shared_start.Expanded._in_slots

    def with_detached_copies(self, tensor):
        is_own = torch.zeros(len(self.token_in_slot), 1, dtype=torch.bool).index_fill(0, self.slot_of_token, True)
        return torch.where(is_own, in_slots(self, tensor), in_slots(self, tensor).detach())

    hf_clm.system.console.forget_notes()
    monkeypatch.setattr(shared_start.Expanded, "_in_slots", with_detached_copies)
    labels = tuned(ill_conditioned("llama"), chats()).labels
    assert LABEL not in labels and "no padding" in labels
    assert "sharing the documents' start is off: its gradient" in capsys.readouterr().out
