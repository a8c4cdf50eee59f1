"""From sources to the samples of a run, with the ledger that accounts for them."""

from hf_clm.data.preparation.block_size import check_block_size
from hf_clm.data.preparation.finding import discover
from hf_clm.data.preparation.preparer import Data, Preparation, TrainingSet
from hf_clm.data.store.location import cache_folder, check_cache_folder

__all__ = ["Data", "Preparation", "TrainingSet", "cache_folder", "check_block_size", "check_cache_folder", "discover"]
