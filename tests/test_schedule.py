import math

import pytest
import torch

from hf_clm import OneCycleLinear


def course(steps, make):
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=1e-3)
    schedule, seen = make(optimizer), []
    for _ in range(steps):
        seen.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"][0]))
        schedule.step()
    return seen


def test_it_is_sound_at_every_length():
    for steps in range(1, 1001):
        rates, betas = zip(*course(steps, lambda optimizer: OneCycleLinear(optimizer, steps)), strict=True)  # noqa: B023
        assert all(math.isfinite(rate) and 4e-6 - 1e-18 <= rate <= 1e-3 for rate in rates)
        assert all(0.85 <= beta <= 0.95 + 1e-15 for beta in betas)
        assert max(rates) > 0.95e-3
        if steps >= 3:
            assert rates[0] == pytest.approx(4e-5) and rates[1] > rates[0] and rates[-1] == pytest.approx(4e-6)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("steps", [101, 150, 200, 777, 1000])
def test_it_equals_torchs_above_100_steps(steps):
    theirs = course(
        steps,
        lambda o: torch.optim.lr_scheduler.OneCycleLR(
            o, 1e-3, steps, pct_start=0.01, anneal_strategy="linear", final_div_factor=10
        ),
    )
    torch.testing.assert_close(course(steps, lambda o: OneCycleLinear(o, steps)), theirs, rtol=1e-12, atol=0)


@pytest.mark.parametrize("warmup", [0, 1, 5, 20, 50])
def test_warmup_steps_set_the_rise(warmup):
    rates, betas = zip(
        *course(20, lambda o: OneCycleLinear(o, 20, warmup_steps=warmup, cycle_beta1=False)), strict=True
    )
    assert rates.index(max(rates)) == {0: 0, 1: 1, 5: 4, 20: 19, 50: 19}[warmup]
    assert set(betas) == {0.9} and min(rates) > 0
