"""The computed shuffle: that it is one, that it looks random, and that it never changes."""

import hashlib
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_clm.data.sampling.bijection import shuffled

BILLION = 10**9


def deviations_from_uniform(cells, count):
    """The chi-squared statistic of numbers below `count`, in standard deviations from what chance would give."""
    expected = len(cells) / count
    statistic = ((np.bincount(cells, minlength=count) - expected) ** 2).sum() / expected
    return abs(statistic - (count - 1)) / math.sqrt(2 * (count - 1))


def with_pythons_integers(place, size, key, scan):
    def hashed(value):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")
    scans_key = hashed((seed + scan * 0x9E3779B97F4A7C15) % 2**64)
    high_base = max(8, math.isqrt(size))
    bases = [high_base, max(8, (size + high_base - 1) // high_base)]
    while True:
        digits = list(divmod(place, bases[1]))
        for number in range(12):
            changed = number % 2
            added = hashed(scans_key ^ digits[1 - changed] ^ number << 32) >> 1
            digits[changed] = (digits[changed] + added) % bases[changed]
        place = digits[0] * bases[1] + digits[1]
        if place < size:
            return place


@given(st.integers(1, 3000), st.sampled_from(["a", "b"]), st.integers(0, 10**6))
def test_every_number_comes_once(size, key, scan):
    assert sorted(shuffled(np.arange(size), size, key, scan).tolist()) == list(range(size))


@given(st.integers(1, 2**50), st.floats(0, 1, exclude_max=True), st.integers(0, 2**40))
def test_it_needs_nothing_of_numpy_but_its_arithmetic(size, fraction, scan):
    place = int(size * fraction)
    assert shuffled(np.array([place]), size, "key", scan).item() == with_pythons_integers(place, size, "key", scan)


def test_it_never_changes_since_stored_runs_go_on_with_it():
    assert shuffled(np.arange(10), 10, "seed 42, source 0").tolist() == [5, 9, 6, 0, 4, 1, 8, 3, 7, 2]
    assert shuffled(np.array([0, 1, BILLION - 1]), BILLION, "seed 42, source 0", scans=3).tolist() == [
        265813423,
        308508853,
        5192086,
    ]


def test_all_orders_of_a_few_numbers_are_as_likely():
    scans = 12_000
    orders = shuffled(np.tile(np.arange(5), scans), 5, "key", np.repeat(np.arange(scans), 5)).reshape(scans, 5)
    _, which = np.unique(orders, axis=0, return_inverse=True)
    assert deviations_from_uniform(which.ravel(), math.factorial(5)) < 4


@pytest.mark.parametrize("size", [10_000_001, BILLION, 2**40])
def test_a_sample_says_nothing_of_its_neighbours_or_of_other_scans_and_seeds(size):
    places = size // 3 + np.arange(60_000)
    order = shuffled(places, size, "seed 0")
    others = [
        shuffled(places + len(places), size, "seed 0"),
        shuffled(places, size, "seed 0", scans=1),
        shuffled(places, size, "seed 1"),
    ]
    # In the last pair, each two places have a digit in common.
    one_digit_on = shuffled(places[:3000] + math.isqrt(size) + 1, size, "seed 0")
    pairs = [(order[::2], order[1::2]), *((order, other) for other in others), (order[:3000], one_digit_on)]
    for one, other in pairs:
        assert deviations_from_uniform(one * 16 // size * 16 + other * 16 // size, 256) < 4
        assert deviations_from_uniform(one % 16 * 16 + other % 16, 256) < 4
        assert deviations_from_uniform((one - other) % size * 256 // size, 256) < 4
    assert deviations_from_uniform(places % 16 * 16 + order % 16, 256) < 4
