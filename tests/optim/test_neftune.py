import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import hf_clm
from tests import support


class Noise(TrainerCallback):
    """The largest noise on the embeddings in each pass."""

    def __init__(self):
        self.largest = []

    def on_train_begin(self, args, state, control, model, **_):
        def measure(module, inputs, output):
            if module.training:
                self.largest.append(float((output - module.weight[inputs[0]]).detach().abs().max()))

        model.get_input_embeddings().register_forward_hook(measure)


def test_neftune_is_as_strong_as_a_stock_trainers(base):
    rows = support.id_rows(16, shortest=8, longest=60)
    shared = {
        "neftune_noise_alpha": 5,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "use_cpu": True,
    }
    theirs = Noise()
    ours = Noise()

    def pad(samples):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in samples], batch_first=True)
        return {"input_ids": ids, "labels": ids}

    model = AutoModelForCausalLM.from_pretrained(base)
    samples = [{"input_ids": row} for row in rows]
    Trainer(
        model, TrainingArguments("stock", **shared), data_collator=pad, train_dataset=samples, callbacks=[theirs]
    ).train()
    trainer = hf_clm.train(shared, model=base, train_file=support.write_jsonl("rows.jsonl", rows), callbacks=[ours])
    assert "no padding" in trainer.tuning.labels
    assert len(ours.largest) == 4
    assert ours.largest == pytest.approx(theirs.largest, rel=0.005)
