"""A limit on what all sources of a process use together, so that a mixture of thousands costs no more than a few."""

import weakref


class Allowance:
    def __init__(self, total: int) -> None:
        self.left = total

    def take(self, amount: int, owner: object) -> None:
        """The amount comes back when `owner` is no longer used."""
        self.left -= amount
        weakref.finalize(owner, self._give_back, amount)

    def _give_back(self, amount: int) -> None:
        self.left += amount
