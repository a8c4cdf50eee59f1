"""The metric that chooses the best model."""

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.events import Event
from hf_clm.checkpoints import best
from hf_clm.checkpoints.output_dir import output_dir_of
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import evaluations
from hf_clm.evaluation import best_metric


class BestModelCallback(TrainerCallback):
    """Finds metric_for_best_model in the logs. Trainer would compare a newly chosen one with the former's best."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        for log in evaluations(state):
            best_metric.settle_by_log(args, log)
        best.follow_metric(state, args, RunFolder(output_dir_of(args)))

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        best_metric.settle_by_log(args, Event(kwargs).logs)
