"""Extensions in whole runs: the examples of docs/extending.md, resume, rollback and several processes."""

import re
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, default_data_collator

import hf_clm
from tests import support
from tests.extending import extensions
from tests.support import distance, id_rows, logged

TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Three steps of 8 rows and one of a single row, which leaves a second process without a sample.
ROWS = id_rows(25)
PLAIN = {
    "optim": "sgd",
    "learning_rate": 0.5,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "weight_decay": 0,
    "num_train_epochs": 1,
    "dataloader_drop_last": False,
    "train_sampling_strategy": "sequential",
}


def example(keyword):
    """What an example of the page passes to hf_clm.train under this keyword."""
    page = (support.ROOT / "docs/extending.md").read_text()
    (source,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if keyword in block]
    with mock.patch("hf_clm.train") as train:
        exec(source, {})
    return {keyword: train.call_args.kwargs[keyword]}


def z_loss_of_row(model, ids):
    logits = model(ids).logits[0, :-1]
    log_sum = logits.exp().sum(1).log()
    return (log_sum - logits.gather(1, ids[0, 1:, None])[:, 0] + 1e-4 * log_sum**2).sum()


def distillation_of_row(model, ids):
    student = model(ids).logits[0, :-1].softmax(1)
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER)(ids).logits[0, :-1].softmax(1).detach()
    return (-student.gather(1, ids[0, 1:, None]).log().sum() + (teacher * (teacher / student).log()).sum()) / 2


ORACLES = {"compute_loss_func": z_loss_of_row, "trainer_class": distillation_of_row}


def plain_loop(base, loss_of_row):
    """SGD on one row at a time. Returns the weights and each step's loss."""
    model = AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.SGD(model.parameters(), lr=PLAIN["learning_rate"])
    losses = []
    for start in range(0, len(ROWS), 8):
        rows = ROWS[start : start + 8]
        loss = sum(loss_of_row(model, torch.tensor([row])) for row in rows) / sum(len(row) - 1 for row in rows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.state_dict(), losses


@pytest.fixture
def plain_settings(settings):
    support.tiny_model("llama", seed=1, initializer_range=0.2).save_pretrained(TEACHER)
    return {**settings, **PLAIN, "train_file": support.write_jsonl("ragged.jsonl", ROWS)}


@pytest.mark.parametrize("keyword", ORACLES)
def test_an_example_matches_a_plain_loop(keyword, plain_settings, base):
    hf_clm.train(plain_settings, **example(keyword))
    weights, losses = plain_loop(base, ORACLES[keyword])
    assert distance("out", weights) < 1e-5
    assert logged("out", "train/loss") == pytest.approx(losses, rel=1e-5)
    exact_loss = support.mean_loss("out", id_rows(7, seed=1))
    assert logged("out", "eval/perplexity") == pytest.approx([torch.e**exact_loss], rel=1e-5)


BOTH_EXAMPLES = """
from tests.extending.test_whole_runs import example
hf_clm.train(settings, **example(os.environ["KEYWORD"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keyword", "backend"),
    [
        ("compute_loss_func", {}),
        ("trainer_class", {}),
        ("trainer_class", {"fsdp": True}),
        ("compute_loss_func", {"deepspeed": support.zero(2)}),
        ("trainer_class", {"deepspeed": support.zero(3)}),
    ],
    ids=str,
)
def test_an_example_on_two_processes(keyword, backend, plain_settings, base):
    settings = {**plain_settings, **backend, "eval_on_start": True}
    if "deepspeed" in backend:
        settings["deepspeed"] = {**backend["deepspeed"], "zero_allow_untested_optimizer": True}
    support.forked(settings, 2, support.script(BOTH_EXAMPLES), KEYWORD=keyword)
    weights, losses = plain_loop(base, ORACLES[keyword])
    assert distance("out", weights) < 1e-5
    assert logged("out", "train/loss") == pytest.approx(losses, rel=1e-5)


EVALUATES_FIRST = """
from tests.extending import extensions
make = getattr(extensions, os.environ["TRAINER"])
data = {"train_dataset": extensions.ROWS[:16], "eval_dataset": extensions.HELD_OUT[:4]}
trainer = make(extensions.PenalisesLogits, **data)
if isinstance(trainer, hf_clm.ClmTrainer):  # after this, a stock Trainer would not wrap its model for DDP
    trainer.evaluate()
trainer.train()
trainer.save_model(os.environ["TRAINER"])
trainer.save_state()
"""


@pytest.mark.slow
def test_two_processes_that_evaluate_first_match_a_stock_trainer():
    for trainer in ("our_trainer", "stock_trainer"):
        support.forked({}, 2, support.script(EVALUATES_FIRST), TRAINER=trainer)
    assert distance("our_trainer", "stock_trainer") < 1e-5
    for key in ("loss", "eval_loss"):
        ours, stock = (
            [entry[key] for entry in support.read(folder, "trainer_state.json")["log_history"] if key in entry]
            for folder in ("out", "stock")
        )
        assert stock and ours == pytest.approx(stock, rel=1e-5)


def collate_with_weights(samples):
    assert all(type(sample["input_ids"]) is list for sample in samples)
    batch = extensions.pad([{**sample, "labels": sample["input_ids"]} for sample in samples])
    return {**batch, "weights": (batch["input_ids"] % 3) / 2}


class Weighted(extensions.WeighsTokens, hf_clm.ClmTrainer):
    pass


def everything():
    return {
        "trainer_class": Weighted,
        "data_collator": collate_with_weights,
        "optimizer_cls_and_kwargs": (torch.optim.RMSprop, {"lr": 1e-4, "momentum": 0.5}),
        "compute_metrics": lambda prediction: {"rows": len(prediction.predictions)},
    }


class Interrupts(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 4:
            signal.raise_signal(signal.SIGTERM)


def test_a_run_with_every_extension_resumes_exactly(settings):
    trainer = hf_clm.train(settings, output_dir="whole", **everything())
    assert isinstance(trainer.optimizer.optimizer, torch.optim.RMSprop)
    assert logged("whole", "eval/rows") == [7, 7]
    with pytest.raises(SystemExit):
        hf_clm.train(settings, callbacks=[Interrupts()], **everything())
    assert not Path("out/model.safetensors").exists()
    hf_clm.train(settings, **everything())
    assert distance("out", "whole") == 0
    for metric in ("train/loss", "train/learning_rate", "eval/loss"):
        assert logged("out", metric) == logged("whole", metric)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_collator_of_transformers_gives_our_own_collators_weights(streaming, text_settings):
    settings = {**text_settings, "streaming": streaming, "max_steps": 2, "eval_strategy": "no"}
    hf_clm.train(settings, output_dir="ours")
    hf_clm.train(settings, data_collator=default_data_collator)
    assert distance("out", "ours") == 0


def test_a_collator_that_drops_the_documents_bounds_is_refused(text_settings):
    def collate(samples):
        return {"input_ids": torch.tensor([sample["input_ids"] for sample in samples])}

    with pytest.raises(hf_clm.UserError, match="data_collator leaves out position_ids"):
        hf_clm.train(text_settings, isolate_documents=True, data_collator=collate)


def test_another_loss_is_another_run(settings):
    hf_clm.train(settings, max_steps=2, compute_loss_func=extensions.squared_loss)
    with pytest.raises(hf_clm.UserError, match="squared_loss"):
        hf_clm.train(settings, max_steps=2)


def test_a_rollback_omits_the_data_on_which_an_own_loss_explodes(settings, capsys):
    bad_row = id_rows(50)[35]

    def explodes(outputs, labels, num_items_in_batch):
        is_bad = any(row[: len(bad_row)] == bad_row for row in labels.tolist())
        return extensions.squared_loss(outputs, labels, num_items_in_batch) * (torch.inf if is_bad else 1)

    given = {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "save_steps": 2}
    trainer = hf_clm.train(settings, **given, spike_guard="rollback", compute_loss_func=explodes)
    assert support.read("out", "run.json")["passed_over"] == [5]
    assert trainer.state.global_step == 6
    assert all(weight.isfinite().all() for weight in support.weights("out").values())


def test_a_trainer_class_that_drops_the_runs_facts_is_refused(settings):
    class Forgetful(hf_clm.ClmTrainer):
        def __init__(self, model, args, train_dataset, **_):
            super().__init__(model, args, train_dataset=train_dataset)

    with pytest.raises(hf_clm.UserError, match=r"Take \*\*kwargs"):
        hf_clm.train(settings, trainer_class=Forgetful)


def test_a_trainer_class_must_be_one_of_ours(settings):
    with pytest.raises(hf_clm.UserError, match="ClmTrainer"):
        hf_clm.train(settings, trainer_class=Trainer)
