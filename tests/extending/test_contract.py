"""What works on a stock Trainer works on ours, and gives the same weights and logs."""

import copy
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest
import torch
from transformers import DataCollatorForSeq2Seq, LlamaForCausalLM, TrainerCallback
from transformers.integrations import TensorBoardCallback

import hf_clm
from hf_clm.checkpoints.saver import Saver
from hf_clm.system import console
from tests import support
from tests.extending import extensions
from tests.extending.extensions import HELD_OUT, ROWS, history, our_trainer, pad, stock_trainer


def assert_train_alike(ours, stock, keys=("loss", "grad_norm", "learning_rate", "train_loss")):
    initial = {name: weight.clone() for name, weight in stock.model.state_dict().items()}
    stock.train()
    ours.train()
    assert support.distance(stock.model.state_dict(), initial) > 1e-3
    assert support.distance(ours.model.state_dict(), stock.model.state_dict()) < 1e-5
    for key in keys:
        assert history(stock, key)
        assert history(ours, key) == pytest.approx(history(stock, key), rel=1e-5), key


WITH_EVALUATION = ("loss", "grad_norm", "learning_rate", "train_loss", "eval_loss")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("settings", [{}, {"gradient_accumulation_steps": 1}, {"logging_steps": 5}], ids=str)
@pytest.mark.parametrize(
    "extension", [extensions.PenalisesLogits, extensions.ReadsHiddenStates, extensions.AveragesEachMicroBatch]
)
def test_compute_loss(extension, settings):
    assert_train_alike(our_trainer(extension, settings), stock_trainer(extension, settings), WITH_EVALUATION)


def test_compute_loss_func():
    options = {"compute_loss_func": extensions.squared_loss}
    assert_train_alike(our_trainer(**options), stock_trainer(**options), WITH_EVALUATION)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "extension",
    [extensions.CorruptsInputs, extensions.HidesTokens, extensions.FeedsEmbeddings, extensions.RunsBackwardItself],
)
def test_training_step(extension):
    assert_train_alike(our_trainer(extension), stock_trainer(extension))


def test_prediction_step():
    extension = extensions.DoublesEvaluationLoss
    ours = our_trainer(extension)
    assert_train_alike(ours, stock_trainer(extension), WITH_EVALUATION)
    exact_loss = support.mean_loss(ours.model, [row["input_ids"] for row in HELD_OUT])
    assert history(ours, "eval_perplexity")[-1] == pytest.approx(torch.e**exact_loss, rel=1e-5)


def test_a_sampler():
    assert_train_alike(our_trainer(extensions.ReversesOrder), stock_trainer(extensions.ReversesOrder))


def weighted(rows):
    return [{**row, "weights": [token % 3 / 2 for token in row["input_ids"]]} for row in rows]


def test_a_model_whose_forward_weighs_tokens():
    class WeightedLlama(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels=None, weights=None, **options):
            outputs = super().forward(input_ids, attention_mask)
            if labels is None:
                return outputs
            loss = (extensions.token_losses(outputs.logits, labels) * weights[:, 1:]).mean()
            return {"loss": loss, "logits": outputs.logits}

    def options():
        torch.manual_seed(0)
        model = WeightedLlama(support.tiny_config("llama"))
        return {
            "model": model,
            "data_collator": pad,
            "train_dataset": weighted(ROWS),
            "eval_dataset": weighted(HELD_OUT),
        }

    assert_train_alike(our_trainer(**options()), stock_trainer(**options()), WITH_EVALUATION)


def test_a_models_loss_function():
    def loss_function(logits, labels, num_items_in_batch=None, **_):
        return extensions.squared_loss(SimpleNamespace(logits=logits), labels, num_items_in_batch)

    def model():
        model = support.tiny_model("llama")
        model.loss_function = loss_function
        return model

    assert_train_alike(our_trainer(model=model()), stock_trainer(model=model()), WITH_EVALUATION)


@pytest.mark.parametrize("collator", [pad, None], ids=["the user's collator", "ours"])
def test_a_column_of_weights_for_each_token(collator):
    options = {
        "extension": extensions.WeighsTokens,
        "settings": {"remove_unused_columns": False},
        "train_dataset": weighted(ROWS),
        "eval_dataset": weighted(HELD_OUT),
    }
    assert_train_alike(our_trainer(**options, data_collator=collator), stock_trainer(**options), WITH_EVALUATION)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_collator_of_transformers_on_rows_with_other_columns(side, tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = side
    rows = [{**row, "labels": [-100, *row["labels"][1:]], "note": "some text"} for row in ROWS]
    options = {"data_collator": DataCollatorForSeq2Seq(tokenizer), "train_dataset": rows}
    assert_train_alike(our_trainer(**options), stock_trainer(**options))


def test_model_init_gives_each_training_a_fresh_model():
    def model_init():
        return LlamaForCausalLM(support.tiny_config("llama"))

    ours, stock = our_trainer(model_init=model_init), stock_trainer(model_init=model_init)
    assert_train_alike(ours, stock)
    first = ours.model
    ours.train()
    assert ours.model is not first
    assert support.distance(ours.model.state_dict(), first.state_dict()) == 0
    assert "head loss in chunks" in ours.tuning.labels


def test_optimizers():
    def with_own_optimizer(make_trainer):
        model = support.tiny_model("llama")
        optimizer = torch.optim.RMSprop(model.parameters(), lr=5e-4, eps=1e-5)
        return make_trainer(model=model, optimizers=(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3)))

    assert_train_alike(with_own_optimizer(our_trainer), with_own_optimizer(stock_trainer))


def test_optimizer_cls_and_kwargs():
    def options():
        return {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.5})}

    assert_train_alike(our_trainer(**options()), stock_trainer(**options()))


def test_compute_metrics_and_predict():
    def compute_metrics(prediction):
        return {"right": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:])[:, :2].sum()}

    options = {"compute_metrics": compute_metrics, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    ours, stock = our_trainer(**options), stock_trainer(**options)
    assert_train_alike(ours, stock, keys=["eval_right"])
    assert (ours.predict(HELD_OUT).predictions == stock.predict(HELD_OUT).predictions).all()


def test_a_loss_that_is_set_after_the_constructor():
    ours, stock = our_trainer(), stock_trainer()
    ours.compute_loss_func = stock.compute_loss_func = extensions.squared_loss
    assert_train_alike(ours, stock, WITH_EVALUATION)


def test_an_own_loss_keeps_packed_documents_apart():
    documents = support.id_rows(8, 6, 6)
    packed = [
        {"input_ids": first + second, "position_ids": 2 * list(range(6))}
        for first, second in zip(documents[::2], documents[1::2], strict=True)
    ]
    apart = [{"input_ids": row, "labels": row} for row in documents]
    options = {"compute_loss_func": extensions.squared_loss}
    ours = our_trainer(settings={"per_device_train_batch_size": 1}, train_dataset=packed, **options)
    assert_train_alike(ours, stock_trainer(train_dataset=apart, **options))


def test_an_own_loss_may_turn_the_adapters_off():
    from peft import LoraConfig, get_peft_model

    class StaysNearTheBaseModel:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            with torch.no_grad(), model.disable_adapter():
                reference = model(**inputs).logits
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            loss = loss + 5 * (outputs.logits - reference)[inputs["attention_mask"].bool()].square().mean()
            return (loss, outputs) if return_outputs else loss

    def with_adapters(make_trainer):
        config = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
        return make_trainer(StaysNearTheBaseModel, model=get_peft_model(support.tiny_model("llama"), config).double())

    assert_train_alike(with_adapters(our_trainer), with_adapters(stock_trainer), WITH_EVALUATION)


def test_a_speed_up_steps_aside_with_one_line_and_the_rest_stay_on(capsys):
    usual = our_trainer().tuning.labels
    console.forget_notes()  # each is printed only once
    capsys.readouterr()
    left = our_trainer(compute_loss_func=extensions.squared_loss).tuning.labels
    notes = [line for line in "".join(capsys.readouterr()).splitlines() if " is off: your compute_loss_func" in line]
    assert "clipping inside AdamW" in left
    assert "head loss in chunks" in set(usual) - set(left)
    assert len(notes) == len(set(notes)) and any("may need the logits" in line for line in notes)
    assert "head loss in chunks" in our_trainer(extensions.CorruptsInputs).tuning.labels


class RecordsEvents(TrainerCallback):
    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda args, state, control, **_: self.events.append((name, state.global_step))
        return super().__getattribute__(name)


@pytest.mark.parametrize(
    "settings",
    [
        {"save_strategy": "epoch"},
        {"save_strategy": "steps", "save_steps": 5, "eval_strategy": "steps", "eval_steps": 5},
    ],
    ids=["by epochs", "by steps"],
)
def test_callbacks_see_trainers_events_in_trainers_order(settings):
    ours, stock = RecordsEvents(), RecordsEvents()
    our_trainer(settings=settings, callbacks=[ours]).train()
    stock_trainer(settings=settings, callbacks=[stock]).train()
    assert len({name for name, _ in stock.events}) == 14
    assert ours.events == stock.events


def test_a_callback_sees_the_clipped_gradient():
    class ReadsGradient(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            norms.append(float(torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])))

    norms = []
    our_trainer(callbacks=[ReadsGradient()]).train()
    assert norms == pytest.approx([0.3] * 10, rel=1e-4)


@pytest.mark.parametrize("added_later", [False, True])
def test_what_a_callback_adds_to_a_log_reaches_the_file_and_the_trackers(added_later):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class AddsToLogs(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                logs["doubled"] = torch.tensor(2.0 * state.global_step)

    trainer = our_trainer(settings={"report_to": "tensorboard"}, callbacks=[] if added_later else [AddsToLogs()])
    if added_later:
        trainer.add_callback(AddsToLogs())
    assert trainer.callback_handler.of_class(TensorBoardCallback)
    trainer.train()
    expected = [2.0 * step for step in range(1, 11)]
    events = EventAccumulator(str(next(Path("out").rglob("events.out.*")))).Reload()
    assert [event.value for event in events.Scalars("train/doubled")] == expected
    assert support.logged("out", "train/doubled") == history(trainer, "doubled") == expected


def test_what_an_override_logs_reaches_the_file():
    class LogsItsOwn(extensions.PenalisesLogits):
        def log(self, logs, start_time=None):
            super().log({**logs, "own": 1.5} if "loss" in logs else logs, start_time)

    our_trainer(LogsItsOwn).train()
    assert support.logged("out", "train/own") == [1.5] * 10


def test_a_save_is_awaited_for_a_users_on_save_and_never_for_ours(monkeypatch):
    class ReadsCheckpoint(TrainerCallback):
        def on_save(self, args, state, control, **_):
            found.append(Path(f"out/checkpoint-{state.global_step}/model.safetensors").exists())

    found = []
    settings = {"save_strategy": "steps", "save_steps": 3, "max_steps": 4, "eval_strategy": "no"}
    our_trainer(settings=settings, callbacks=[ReadsCheckpoint()]).train()
    assert found == [True, True]

    class SignalsNextStep(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3:
                next_step_began.set()

    def write_after_the_next_step_began(*arguments):
        assert next_step_began.wait(30)
        write(*arguments)

    next_step_began, write = Event(), Saver._write
    monkeypatch.setattr(Saver, "_write", write_after_the_next_step_began)
    trainer = our_trainer(settings=settings, callbacks=[SignalsNextStep()])
    trainer.args.output_dir = "background"
    trainer.train()
    assert Path("background/checkpoint-3/model.safetensors").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "either a model or a model_init"),
        ({"model_init": lambda: None, "optimizers": (object(), None)}, "Use optimizer_cls_and_kwargs"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(hf_clm.UserError, match=message):
        our_trainer(**options)
