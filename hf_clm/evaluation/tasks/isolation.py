"""Keeping lm_eval and the run apart."""

import logging
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from hf_clm.system import internals
from hf_clm.system.attributes import replaced
from hf_clm.system.device import Device


@contextmanager
def isolated(device: Device) -> Iterator[None]:
    """Within this, lm_eval has the seeds of its command line, and is silent. The run's random state is restored."""
    logger = logging.getLogger("lm_eval")
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(device.forked_random_state())
        stack.enter_context(internals.without_lm_evals_progress_bars())
        stack.enter_context(replaced(sys, dont_write_bytecode=True))  # or __pycache__ appears beside a task's code
        logger.setLevel(logging.ERROR)
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        device.seed(DEFAULT_OTHER_SEED)
        yield
