"""Ways in which people extend a Trainer, written for a stock one, and a run of each on both trainers."""

import torch
import torch.nn.functional as F
from transformers import Trainer, TrainingArguments

import hf_clm
from tests import support

# Rows of unequal length. Their number leaves a last step with one short micro-batch.
ROWS = [{"input_ids": row, "labels": row} for row in support.id_rows(19)]
HELD_OUT = [{"input_ids": row, "labels": row} for row in support.id_rows(5, seed=1)]
SETTINGS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 2,
    "num_train_epochs": 2,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-6,
    "max_grad_norm": 0.3,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "eval_strategy": "epoch",
    "save_strategy": "no",
    "use_cpu": True,
}


def pad(rows):
    """A collator that owes nothing to ours."""

    def column(values, fill):
        tensors = [torch.tensor(value) for value in values]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=fill)

    batch = {
        "input_ids": column([row["input_ids"] for row in rows], 0),
        "attention_mask": column([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": column([row["labels"] for row in rows], -100),
    }
    if "weights" in rows[0]:
        batch["weights"] = column([row["weights"] for row in rows], 0.0)
    return batch


def token_losses(logits, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


def squared_loss(outputs, labels, num_items_in_batch=None):
    return token_losses(outputs.logits, labels).square().sum() / num_items_in_batch


class Unchanged:
    pass


class PenalisesLogits:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        is_token = inputs["attention_mask"].bool()
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits[is_token].square().mean()
        return (loss, outputs) if return_outputs else loss


class ReadsHiddenStates:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, output_hidden_states=True)
        loss = outputs.loss + outputs.hidden_states[1][inputs["attention_mask"].bool()].abs().mean()
        return (loss, {"loss": loss, "logits": outputs.logits}) if return_outputs else loss


class AveragesEachMicroBatch:
    """As Trainer's manual advises for a loss that ignores num_items_in_batch."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.model_accepts_loss_kwargs = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = token_losses(outputs.logits, labels).sum() / (labels[:, 1:] != -100).sum()
        return (loss, outputs) if return_outputs else loss


class WeighsTokens:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        weights = inputs.pop("weights")
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        loss = (token_losses(outputs.logits, inputs["labels"]) * weights[:, 1:]).sum() / num_items_in_batch
        return (loss, outputs) if return_outputs else loss


class CorruptsInputs:
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs["input_ids"] = inputs["input_ids"].masked_fill(inputs["input_ids"] % 5 == 0, 7)
        return super().training_step(model, inputs, num_items_in_batch) + 1


class HidesTokens:
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs["attention_mask"][:, 1] = 0
        return super().training_step(model, inputs, num_items_in_batch)


class FeedsEmbeddings:
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs = self._prepare_inputs(inputs)
        inputs["inputs_embeds"] = 2 * self.model.get_input_embeddings()(inputs.pop("input_ids"))
        return super().training_step(model, inputs, num_items_in_batch)


class RunsBackwardItself:
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = 3 * self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


class DoublesEvaluationLoss:
    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        assert inputs.keys() == {"input_ids", "attention_mask", "labels"}
        loss, logits, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        return 2 * loss, logits, labels


class ReversesOrder:
    def _get_train_sampler(self, train_dataset=None):
        return range(len(self.train_dataset))[::-1]


def stock_trainer(extension=Unchanged, settings=None, **options):
    args = TrainingArguments("stock", **{**SETTINGS, **(settings or {})})
    return _made(extension, Trainer, args, {"data_collator": pad, **options})


def our_trainer(extension=Unchanged, settings=None, **options):
    args = hf_clm.ClmTrainingArguments("out", recipe="trainer", **{**SETTINGS, **(settings or {})})
    return _made(extension, hf_clm.ClmTrainer, args, options)


def _made(extension, base, args, options):
    if "model" not in options and "model_init" not in options:
        options = {"model": support.tiny_model("llama"), **options}
    trainer_class = type("Extended", (extension, base), {"__module__": __name__})
    return trainer_class(args=args, **{"train_dataset": ROWS, "eval_dataset": HELD_OUT, **options})


def history(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]
