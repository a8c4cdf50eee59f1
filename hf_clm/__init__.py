"""A causal-language-model trainer on the Hugging Face Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING

from hf_clm.system import import_noise

__version__ = "0.1.0"
import_noise.silence()

# Names load on first use, so that `hf-clm --help` does not wait for torch.
_MODULE_OF_NAME = {
    "train": "run",
    "ClmTrainer": "trainer",
    "ClmTrainingArguments": "config.training",
    "ModelArguments": "config.arguments",
    "DataArguments": "config.arguments",
    "ClmCollator": "data.collator",
    "OneCycleLinear": "schedule",
    "EpochExportCallback": "callbacks.epoch_export",
    "EvalLoggingCallback": "callbacks.eval_logging",
    "MetricsFileCallback": "callbacks.metrics_file",
    "ProgressBarCallback": "callbacks.progress",
    "SampleCallback": "callbacks.samples",
    "SpikeGuardCallback": "callbacks.spike_guard",
    "StopSignalCallback": "callbacks.stop_signal",
    "ThroughputCallback": "callbacks.throughput",
    "WandbLoggingCallback": "callbacks.wandb_logging",
    "UserError": "errors",
}
__all__ = list(_MODULE_OF_NAME)

# Editors and type checkers do not run __getattr__, so they get the same names here.
if TYPE_CHECKING:
    from hf_clm.callbacks.epoch_export import EpochExportCallback as EpochExportCallback
    from hf_clm.callbacks.eval_logging import EvalLoggingCallback as EvalLoggingCallback
    from hf_clm.callbacks.metrics_file import MetricsFileCallback as MetricsFileCallback
    from hf_clm.callbacks.progress import ProgressBarCallback as ProgressBarCallback
    from hf_clm.callbacks.samples import SampleCallback as SampleCallback
    from hf_clm.callbacks.spike_guard import SpikeGuardCallback as SpikeGuardCallback
    from hf_clm.callbacks.stop_signal import StopSignalCallback as StopSignalCallback
    from hf_clm.callbacks.throughput import ThroughputCallback as ThroughputCallback
    from hf_clm.callbacks.wandb_logging import WandbLoggingCallback as WandbLoggingCallback
    from hf_clm.config.arguments import DataArguments as DataArguments
    from hf_clm.config.arguments import ModelArguments as ModelArguments
    from hf_clm.config.training import ClmTrainingArguments as ClmTrainingArguments
    from hf_clm.data.collator import ClmCollator as ClmCollator
    from hf_clm.errors import UserError as UserError
    from hf_clm.run import train as train
    from hf_clm.schedule import OneCycleLinear as OneCycleLinear
    from hf_clm.trainer import ClmTrainer as ClmTrainer


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module 'hf_clm' has no attribute {name!r}")
    module = import_module(f"hf_clm.{_MODULE_OF_NAME[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
