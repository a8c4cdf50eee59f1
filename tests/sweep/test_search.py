"""Optuna's choices and its pruning, on made-up scores."""

import math

import pytest

from hf_clm.sweep import search, space
from hf_clm.sweep.search import Curve
from hf_clm.system.sweep_record import Trial


def space_of(**swept):
    return space.parse(swept, origin_of=lambda key: "test", variables=set())


def explore(swept, count, score=lambda values: 0.0, greater_is_better=False):
    trials, scores = [], {}
    for number in range(count):
        values = search.suggest(swept, trials, scores, greater_is_better=greater_is_better)
        if values is None:
            break
        trials.append(Trial(str(number), values, state="finished"))
        scores[str(number)] = score(values)
    return [trial.values for trial in trials]


@pytest.mark.parametrize("sign", [1, -1])
def test_later_trials_gather_where_the_score_is_best(sign):
    def decades_off(values):
        return abs(math.log10(values["learning_rate"]) + 6)

    rates = space_of(learning_rate={"min": 1e-8, "max": 1, "log": True})
    trials = explore(rates, 30, lambda values: sign * decades_off(values), greater_is_better=sign < 0)
    # By chance, a quarter would lie within a decade of the best.
    assert sum(decades_off(values) < 1 for values in trials[-10:]) >= 6


def test_values_are_in_range_short_and_of_their_types():
    swept = space_of(
        adam_beta2={"min": 0.999, "max": 0.9999},
        weight_decay={"min": 0, "max": 0.3, "step": 0.1},
        block_size={"min": 16, "max": 64, "step": 16},
        freeze=[["a"], ["a", "b"], None],
    )
    trials = explore(swept, 15)
    assert len({values["adam_beta2"] for values in trials}) > 10
    for values in trials:
        assert 0.999 <= values["adam_beta2"] <= 0.9999 and len(str(values["adam_beta2"])) <= len("0.9991234")
        assert values["weight_decay"] in (0, 0.1, 0.2, 0.3) and values["freeze"] in (["a"], ["a", "b"], None)
        assert type(values["block_size"]) is int and values["block_size"] in (16, 32, 48, 64)


def test_no_values_are_tried_twice_and_a_small_space_runs_out():
    trials = explore(space_of(seed={"min": 1, "max": 4}, packing=[True, False]), 20)
    assert sorted(tuple(values.values()) for values in trials) == [
        (n, on) for n in (1, 2, 3, 4) for on in (False, True)
    ]


def test_trials_from_outside_a_narrowed_range_and_unfinished_ones_are_no_obstacle():
    earlier = [Trial("a", {"seed": 99}, "finished"), Trial("b", {"seed": 3}, "finished"), Trial("c", {"seed": None})]
    earlier += [Trial("d", {"seed": 0}, "failed"), Trial("e", {"seed": 2}, "started")]
    swept = space_of(seed={"min": 0, "max": 4, "step": 2})
    assert search.suggest(swept, earlier, {"a": 1.0, "b": 1.0}, greater_is_better=False) == {"seed": 4}


# Halfway, these are at 2, 3 and 4. The second was not evaluated there.
FINISHED = [
    Curve([0.1, 0.5, 1], [3, 2, 1]),
    Curve([0.1, 0.4, 0.6, 1], [4, 3.5, 2.5, 2]),
    Curve([0.1, 0.5, 1], [5, 4, 3]),
]


@pytest.mark.parametrize(
    ("curve", "finished", "greater_is_better", "is_pruned"),
    [
        (Curve([0.5], [3.1]), FINISHED, False, True),
        (Curve([0.5], [2.9]), FINISHED, False, False),
        (Curve([0.5], [2.9]), FINISHED, True, True),
        (Curve([0.5], [3.1]), FINISHED, True, False),
        (Curve([0.5], [math.nan]), FINISHED, False, True),
        (Curve([0.1], [9.0]), FINISHED, False, False),
        (Curve([0.5], [9.0]), FINISHED[:2], False, False),
    ],
)
def test_a_trial_is_pruned_if_worse_than_the_median_of_three_after_a_fifth(
    curve, finished, greater_is_better, is_pruned
):
    assert search.should_prune(curve, finished, greater_is_better=greater_is_better) == is_pruned
