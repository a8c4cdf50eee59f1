"""The account of every row and token: ledger.json, and the same in words."""

from hf_clm.data.ledger.accounts import Account, add_epochs, combine, set_streamed
from hf_clm.data.ledger.schema import Ledger
from hf_clm.data.ledger.wording import describe, describe_skipped, split_chat_warnings, warnings

__all__ = [
    "Account",
    "Ledger",
    "add_epochs",
    "combine",
    "describe",
    "describe_skipped",
    "set_streamed",
    "split_chat_warnings",
    "warnings",
]
