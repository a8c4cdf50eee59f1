"""The option embedding_learning_rate."""

import pytest
import torch
from transformers import TrainerCallback, get_cosine_schedule_with_warmup

import hf_clm
from hf_clm.config.settings import from_python
from hf_clm.job.preparing import prepare_job
from tests import support
from tests.model.adapters import RATE, ROWS, assert_same, load, logits, plain_steps, saved_base, short_run

OWN = 3e-3


def onecycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [RATE, OWN], total_steps=4, pct_start=0.5, anneal_strategy="linear", final_div_factor=10
    )


SCHEDULES = {"onecycle": onecycle, "cosine": lambda optimizer: get_cosine_schedule_with_warmup(optimizer, 2, 4)}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_it_trains_as_a_second_group_does_in_a_plain_loop(schedule, capsys):
    run = short_run(saved_base("phi")) | {"lr_scheduler_type": schedule, "warmup_steps": 2}
    hf_clm.train(run, embedding_learning_rate=OWN)

    plain = load("base")
    own = [*plain.model.embed_tokens.parameters(), *plain.lm_head.parameters()]
    groups = [{"params": [value for value in plain.parameters() if value not in set(own)]}, {"params": own, "lr": OWN}]
    assert_same(load("out"), logits(plain_steps(plain, groups=groups, schedule=SCHEDULES[schedule])))
    assert max(support.logged("out", "train/learning_rate")) == pytest.approx(RATE)
    size = sum(parameter.numel() for parameter in own)
    assert f"up to 0.003 on that schedule, for {size:,} parameters" in capsys.readouterr().out


class Rates(TrainerCallback):
    """For each step, the rate of the final norm and that of the embeddings."""

    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, optimizer, **_):
        rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
        self.seen.append((rates[model.model.norm.weight], rates[model.get_input_embeddings().weight]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {"lr_scheduler_type": "onecycle", "optim": "muon"},
        {"lr_scheduler_type": "linear", "weight_decay_scope": "matrices"},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "validation_file": "rows.jsonl"},
    ],
)
def test_a_resume_at_another_learning_rate_leaves_it_as_it_was(more):
    run = support.without(short_run(saved_base("llama")), "validation_split_percentage")
    run |= {"embedding_learning_rate": OWN, "validation_file": "rows.jsonl", **more}
    first, resumed = Rates(), Rates()
    hf_clm.train(run, callbacks=[first])
    changes = {"resume_from_checkpoint": "out/checkpoint-2", "output_dir": "resumed", "learning_rate": 2 * RATE}
    hf_clm.train(run | changes, callbacks=[resumed])

    assert [own / main for main, own in first.seen] == pytest.approx([OWN / RATE] * 4)
    assert resumed.seen == [pytest.approx((2 * main, own)) for main, own in first.seen[2:]]


@pytest.mark.parametrize("given", [{"lora_r": 2}, {"freeze": ["embed_tokens", "lm_head"]}])
def test_it_is_refused_where_nothing_would_have_it(given, settings):
    with pytest.raises(hf_clm.UserError, match="neither the embeddings nor the head train"):
        prepare_job(from_python(settings, given | {"embedding_learning_rate": OWN}, ()))


def test_a_users_own_optimizer_is_left_alone_with_a_note(capsys):
    model = support.tiny_model("llama")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    args = hf_clm.ClmTrainingArguments("out", use_cpu=True, max_steps=1, embedding_learning_rate=OWN)
    rows = [{"input_ids": row} for row in ROWS]
    hf_clm.ClmTrainer(model, args, train_dataset=rows, optimizers=(optimizer, None)).train()
    assert len(optimizer.param_groups) == 1 and "no effect on your own optimizer" in capsys.readouterr().out
