"""A shuffle of which any place can be computed alone. Stored runs depend on every constant here, so none changes.

A number is written as two digits, and each round adds a keyed hash of one digit to the other. Any round can be undone,
so no two numbers meet. This is known as a Feistel network. It uses only integer arithmetic, and no library's generator.
"""

import hashlib
import math

import numpy as np

_ROUNDS = 12  # An even number, so that each digit ends where it began.
_SMALLEST_BASE = 8  # With smaller digits, some orders of a few numbers would be likelier than others.
_ROUND_SHIFT = 32  # A round's number lies above the digit in what is hashed.
# The constants of the hash are those of SplitMix64.
_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def shuffled(places: np.ndarray, size: int, key: str, scans: np.ndarray | int = 0) -> np.ndarray:
    """What lies at these places once the numbers below `size` are shuffled. Each key and scan has its own order."""
    seed = np.uint64(int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little"))
    keys = _hashed(seed + np.broadcast_to(scans, len(places)).astype(np.uint64) * _STRIDE)
    high_base = max(_SMALLEST_BASE, math.isqrt(size))
    low_base = max(_SMALLEST_BASE, -(-size // high_base))
    bases = np.uint64(high_base), np.uint64(low_base)

    numbers = _scrambled(places.astype(np.uint64), keys, *bases)
    # Two digits hold a few more numbers than `size`. Such a one is scrambled again, until it falls within.
    outside = np.flatnonzero(numbers >= size)
    while len(outside):
        numbers[outside] = _scrambled(numbers[outside], keys[outside], *bases)
        outside = outside[numbers[outside] >= size]
    return numbers.astype(np.int64)


def _scrambled(numbers: np.ndarray, keys: np.ndarray, high_base: np.uint64, low_base: np.uint64) -> np.ndarray:
    high, low = np.divmod(numbers, low_base)
    for round_number in range(0, _ROUNDS, 2):
        high = (high + _round_hash(low, keys, round_number)) % high_base
        low = (low + _round_hash(high, keys, round_number + 1)) % low_base
    return high * low_base + low


def _round_hash(digits: np.ndarray, keys: np.ndarray, round_number: int) -> np.ndarray:
    """It has 63 bits, so that adding a digit cannot overflow."""
    return _hashed(keys ^ (digits | np.uint64(round_number << _ROUND_SHIFT))) >> np.uint64(1)


def _hashed(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> np.uint64(30))) * _FIRST_MULTIPLIER
    values = (values ^ (values >> np.uint64(27))) * _SECOND_MULTIPLIER
    return values ^ (values >> np.uint64(31))
