"""A run of four steps, the same steps in a plain loop, and comparing models by their logits."""

import peft
import torch
from transformers import AutoModelForCausalLM

from tests import support

RATE = 1e-2
ROWS = support.id_rows(8, shortest=10, longest=10)
IDS = torch.tensor([[1, 5, 7, 9, 11, 3]])


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def saved_base(kind, folder="base", tokenizer=None, **changes):
    model = support.tiny_model(kind, **changes)
    with torch.no_grad():  # Biases start at 0, which would hide a wrong one.
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def short_run(base, rows=ROWS):
    """Two epochs of two steps, in the rows' order and at one rate."""
    return {
        "model_name_or_path": base, "train_file": support.write_jsonl("rows.jsonl", rows), "output_dir": "out",
        "per_device_train_batch_size": 2, "global_batch_size": 4, "num_train_epochs": 2, "learning_rate": RATE,
        "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential", "max_grad_norm": 0,
        "weight_decay": 0, "adam_beta2": 0.999, "adam_epsilon": 1e-4, "validation_split_percentage": 0,
        "logging_steps": 1, "use_cpu": True,
    }  # fmt: skip


def plain_steps(model, rows=ROWS, groups=None, schedule=None):
    """What `short_run` does. `schedule` makes a scheduler for the optimizer."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(groups or trained, lr=RATE, eps=1e-4, weight_decay=0)
    scheduler = schedule(optimizer) if schedule else None
    for ids in torch.tensor(rows * 2).split(4):
        model.train()(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return model


@torch.no_grad()
def logits(model, ids=IDS):
    return model.eval()(input_ids=ids).logits


def assert_same(model, wanted, ids=IDS):
    torch.testing.assert_close(logits(model, ids), wanted, rtol=0, atol=1e-5)


def assert_exports_agree(trained, folder="out", ids=IDS):
    """The merged model, and each adapter as plain peft loads it."""
    wanted = logits(trained, ids)
    assert_same(load(folder), wanted, ids)
    for name in ("adapter", "epoch-2"):
        assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(f"{folder}/{name}"), wanted, ids)
