"""The best model of a resumed run."""

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints import best
from hf_clm.checkpoints.output_dir import output_dir_of
from hf_clm.checkpoints.run_folder import RunFolder


class BestModelCallback(TrainerCallback):
    """Trainer would compare a newly chosen metric_for_best_model with the best score of the former one."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        best.follow_metric(state, args, RunFolder(output_dir_of(args)))
