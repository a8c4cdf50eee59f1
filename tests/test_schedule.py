import math

import pytest
import torch
from transformers import AutoModelForCausalLM, get_scheduler
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers.trainer_utils import SchedulerType

import hf_clm
from hf_clm import OneCycleLinear, schedule
from tests import support
from tests.support import logged

# For each schedule that cannot do without lr_scheduler_kwargs.
NEEDED_KWARGS = {
    "warmup_stable_decay": {"num_decay_steps": "3"},
    "cosine_with_min_lr": {"min_lr": 1e-5},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
}


def under(name, **kwargs):
    return {"lr_scheduler_type": name, "lr_scheduler_kwargs": kwargs}


def adamw(rate=1e-3):
    return torch.optim.AdamW([torch.zeros(1)], lr=rate)


def rates_and_betas(scheduler, steps):
    """The rate and beta1 of each of these steps, which the scheduler takes."""
    (group,) = scheduler.optimizer.param_groups
    rates = []
    betas = []
    for step in steps:
        rates.append(group["lr"])
        betas.append(group["betas"][0])
        if isinstance(scheduler, schedule.FOLLOW_SCORES):
            scheduler.step(step)  # It gets a score that keeps rising.
        else:
            scheduler.step()
    return rates, betas


def test_onecycle_is_sound_at_every_length():
    for steps in range(1, 1001):
        rates, betas = rates_and_betas(OneCycleLinear(adamw(), steps), range(steps))
        assert all(math.isfinite(rate) and 4e-6 - 1e-18 <= rate <= 1e-3 for rate in rates)
        assert all(0.85 <= beta <= 0.95 + 1e-15 for beta in betas)
        assert max(rates) > 0.95e-3
        if steps >= 3:
            assert rates[0] == pytest.approx(4e-5)
            assert rates[1] > rates[0]
            assert rates[-1] == pytest.approx(4e-6)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("steps", [101, 150, 200, 777, 1000])
def test_onecycle_equals_torchs_above_100_steps(steps):
    ours = OneCycleLinear(adamw(), steps)
    torchs = torch.optim.lr_scheduler.OneCycleLR(
        adamw(), max_lr=1e-3, total_steps=steps, pct_start=0.01, anneal_strategy="linear", final_div_factor=10
    )
    expected = rates_and_betas(torchs, range(steps))
    torch.testing.assert_close(rates_and_betas(ours, range(steps)), expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize(("warmup", "peak_index"), [(0, 0), (1, 1), (5, 4), (20, 19), (50, 19)])
def test_warmup_steps_set_the_rise(warmup, peak_index):
    scheduler = OneCycleLinear(adamw(), 20, warmup_steps=warmup, cycle_beta1=False)
    rates, betas = rates_and_betas(scheduler, range(20))
    assert rates.index(max(rates)) == peak_index
    assert min(rates) > 0
    assert set(betas) == {0.9}


@pytest.mark.parametrize("name", ["reduce_lr_on_plateau", "greedy"])
def test_a_new_rate_on_resume_keeps_the_cuts_made_so_far(name, settings):
    # With this threshold no evaluation counts as better, and under greedy's mode each counts as worse.
    kwargs = {"threshold": 0.99} if name != "greedy" else {"mode": "max", "min_lr": 0}
    settings |= {**under(name, factor=0.5, patience=0, **kwargs), "max_steps": 4, "save_steps": 1}
    hf_clm.train(settings)
    last = logged("out", "train/learning_rate")[-1]
    assert last < 1e-3
    hf_clm.train(settings, output_dir="branch", resume_from_checkpoint="out/checkpoint-3", learning_rate=3e-3)
    assert logged("branch", "train/learning_rate")[-1] == pytest.approx(3 * last)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("name", [kind.value for kind in SchedulerType])
def test_each_restored_schedule_goes_on_as_one_begun_at_the_new_rate(name):
    kwargs = NEEDED_KWARGS | {"greedy": {"min_lr": 0, "patience": 0}, "warmup_stable_decay": {"num_decay_steps": 8}}

    def begun_at(rate):
        return get_scheduler(
            name, adamw(rate), num_warmup_steps=2, num_training_steps=12, scheduler_specific_kwargs=kwargs.get(name)
        )

    stopped = begun_at(1e-3)
    rates_and_betas(stopped, range(6))
    restored = begun_at(5e-3)
    restored.optimizer.load_state_dict(stopped.optimizer.state_dict())
    restored.load_state_dict(stopped.state_dict())
    schedule.restart(restored, learning_rate=5e-3, stored_rate=1e-3)

    rates, _ = rates_and_betas(restored, range(6, 12))
    uninterrupted_rates, _ = rates_and_betas(begun_at(5e-3), range(12))
    assert rates == pytest.approx(uninterrupted_rates[6:])


def test_the_schedule_reaches_a_layer_wise_optimizer(base):
    """As Trainer builds GaLore's and APOLLO's: each parameter steps in a hook, under an optimizer that does nothing."""
    model = AutoModelForCausalLM.from_pretrained(base)
    seen = []
    own = {weight: torch.optim.SGD([weight], lr=1e-3) for weight in model.parameters()}
    first = next(iter(own))
    first.register_post_accumulate_grad_hook(lambda _: seen.append(own[first].param_groups[0]["lr"]))
    args = hf_clm.ClmTrainingArguments(
        output_dir="out", max_steps=4, lr_scheduler_type="linear", save_strategy="no", fast=False, use_cpu=True
    )
    rows = [{"input_ids": row} for row in support.id_rows(40)]
    holder = LayerWiseDummyOptimizer(own, lr=1e-3)
    hf_clm.ClmTrainer(model, args, train_dataset=rows, optimizers=(holder, None)).train()
    assert seen == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
