"""Every option by name, and what we add to those that Trainer declares."""

import dataclasses
import multiprocessing
from functools import cache

from hf_clm.config.arguments import DataArguments, ModelArguments
from hf_clm.config.option import Limits, Option, options_of
from hf_clm.config.training_options import TrainingOptions
from hf_clm.config.trl_options import TrlArguments

# The values of these options are never stored or printed.
SECRETS = frozenset({"token", "hub_token", "env"})

# Trainer accepts values outside these limits, and then fails much later or trains on nothing.
# Published commands use -1 to turn some of these options off.
_LIMITS: dict[str, Limits] = {
    "per_device_train_batch_size": {"at_least": 1},
    "per_device_eval_batch_size": {"at_least": 1},
    "gradient_accumulation_steps": {"at_least": 1},
    "num_train_epochs": {"at_least": 0, "off": -1},
    "max_steps": {"at_least": -1},
    "adam_epsilon": {"at_least": 0},
    "max_grad_norm": {"at_least": 0, "off": -1},
    "label_smoothing_factor": {"at_least": 0, "below": 1},
    "neftune_noise_alpha": {"at_least": 0},
    "logging_steps": {"at_least": 0, "off": -1},
    "eval_steps": {"at_least": 0, "off": -1},
    "eval_delay": {"at_least": 0},
    "save_steps": {"at_least": 0, "off": -1},
    "save_total_limit": {"at_least": 0, "off": -1},
    "dataloader_num_workers": {"at_least": 0},
    "dataloader_prefetch_factor": {"at_least": 1},
    "dataloader_multiprocessing_context": {"choices": multiprocessing.get_all_start_methods()},
    "ddp_bucket_cap_mb": {"at_least": 0},
    "ddp_timeout": {"at_least": 1, "below": 10**10},
    "seed": {"at_least": 0, "below": 2**32},
    "data_seed": {"at_least": 0, "below": 2**32},
    "train_sampling_strategy": {"choices": ["random", "sequential", "group_by_length", "batch_rebalance"]},
    "include_num_input_tokens_seen": {"choices": ["no", "all", "non_padding"]},
}


@cache
def all_options() -> dict[str, Option]:
    """The options of the argument classes, by name."""
    options = {
        **options_of(ModelArguments, "model"),
        **options_of(DataArguments, "data"),
        **options_of(TrainingOptions, "training"),
        **options_of(TrlArguments, "trl"),
    }
    for name, limits in _LIMITS.items():
        options[name] = dataclasses.replace(options[name], metadata={**options[name].metadata, **limits})
    # Trainer keeps these two as deprecated names of activation_checkpointing. old_names translates them.
    del options["gradient_checkpointing"]
    del options["gradient_checkpointing_kwargs"]
    return options
