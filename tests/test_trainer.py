"""Whole runs in this process, against a plain loop and a stock Trainer."""

import json
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

import hf_clm
from hf_clm.optim.wrappers import inner_optimizer
from tests import support
from tests.support import distance, id_rows, logged, without, write_jsonl


class Betas(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        self.seen.append(inner_optimizer(optimizer).param_groups[0]["betas"])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("fast", "tolerance"), [(False, 1e-5), (True, 1e-4)])
def test_the_recipe_matches_a_plain_loop(kind, fast, tolerance):
    rows, model, betas = id_rows(283, 12, 12), support.tiny_model(kind), Betas()
    model.save_pretrained("base")
    history = support.plain_loop(model, rows, batch=2, accumulation=2, epochs=3, rate=1e-3)
    hf_clm.train(
        model="base", train_dataset=write_jsonl("rows.jsonl", rows), output_dir="out", batch_size=2,
        accumulate_grad_batches=2, num_epochs=3,
        learning_rate=1e-3, train_sampling_strategy="sequential", logging_steps=1, fast=fast, use_cpu=True,
        callbacks=[betas],
    )  # fmt: skip
    losses, rates, beta1s = map(list, zip(*history, strict=True))
    assert len(history) == 210
    assert distance("out", model.state_dict()) < tolerance
    assert logged("out", "train/loss") == pytest.approx(losses, abs=tolerance)
    assert logged("out", "train/learning_rate") == pytest.approx(rates, rel=1e-12)
    assert [beta[0] for beta in betas.seen] == pytest.approx(beta1s, rel=1e-12)
    assert {beta[1] for beta in betas.seen} == {0.98}
    assert logged("out", "train/epoch")[69::70] == [1, 2, 3]


@pytest.fixture(scope="module")
def plain_run(base, tmp_path_factory):
    """The folder of the standard run on the plain path."""
    settings = support.standard_settings(base, tmp_path_factory.mktemp("plain"))
    with mock.patch("hf_clm.report.page.chart", return_value=""):
        hf_clm.train(settings, fast=False)
    return settings["output_dir"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "change",
    [
        {"per_device_train_batch_size": 1},
        {"per_device_train_batch_size": 8},
        {"merge_micro_batches": 2},
        {"merge_micro_batches": 3},
        {"fused_loss": False},
        {"activation_checkpointing": True},
        {"attn_implementation": "eager"},
        {"dataloader_num_workers": 2},
        {"per_device_eval_batch_size": 5},
    ],
    ids=str,
)
def test_how_a_step_is_cut_changes_nothing(change, settings, plain_run):
    hf_clm.train(settings, **change)
    assert distance("out", plain_run) < 1e-5
    for metric in ("train/loss", "eval/loss", "eval/accuracy", "train/tokens"):
        assert logged("out", metric) == pytest.approx(logged(plain_run, metric), abs=1e-5)


def test_the_logged_loss_is_weighted_by_tokens(settings, base):
    hf_clm.train(settings, learning_rate=0, logging_steps=3, train_sampling_strategy="sequential", num_train_epochs=1)
    rows = id_rows(50)
    assert logged("out", "train/loss") == pytest.approx(
        [support.mean_loss(base, rows[at : at + 24]) for at in (0, 24)], abs=1e-5
    )
    assert logged("out", "train/tokens")[-1] == sum(map(len, rows[:48]))


def test_each_export_reproduces_its_evaluation(settings, capsys):
    hf_clm.train(settings, num_train_epochs=2.5)
    held, losses = id_rows(7, seed=1), logged("out", "eval/loss")
    for folder, loss in zip(("out/epoch-1", "out/epoch-2", "out"), losses, strict=True):
        assert support.mean_loss(folder, held) == pytest.approx(loss, abs=1e-5)
        assert support.read(folder, "config.json")["use_cache"] is True
        assert f"{loss:.4f}" in Path(folder, "README.md").read_text()
    assert not Path("out/epoch-3").exists()
    model = AutoModelForCausalLM.from_pretrained("out")
    right = sum(
        int((model(torch.tensor([row])).logits[0, :-1].argmax(1) == torch.tensor(row[1:])).sum()) for row in held
    )
    assert logged("out", "eval/accuracy")[-1] == right / sum(len(row) - 1 for row in held)
    printed = [
        float(line.split()[1]) for line in capsys.readouterr().out.splitlines() if line.startswith("Eval_mean_loss")
    ]
    assert printed == losses
    assert support.read("out", "all_results.json")["eval_loss"] == losses[-1]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "given", [{}, {"weight_decay": 0.1, "adam_beta1": 0.8, "run_name": "named"}, {"recipe": "trainer"}], ids=str
)
def test_args_json_repeats_the_run(given, settings):
    hf_clm.train(settings, **given)
    name = given.get("run_name", "")
    hf_clm.train(Path("out", name, "args.json"), output_dir="again")
    assert distance(Path("again", name), Path("out", name)) == 0


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"lr_scheduler_type": "cosine", "warmup_steps": 0.25, "weight_decay": 0.1},
        {"optim": "sgd", "label_smoothing_factor": 0.1, "gradient_accumulation_steps": 1},
        {"optim": "adafactor"},
    ],
    ids=str,
)
def test_recipe_trainer_ends_on_a_stock_trainers_weights(given, base):
    rows = id_rows(27, 10, 10)
    shared = {
        "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 2,
        "learning_rate": 1e-3,
        "train_sampling_strategy": "sequential", "use_cpu": True, **given,
    }  # fmt: skip
    model = AutoModelForCausalLM.from_pretrained(base)
    Trainer(
        model, TrainingArguments("stock", **shared), train_dataset=[{"input_ids": row, "labels": row} for row in rows]
    ).train()
    hf_clm.train(shared, model=base, train_file=write_jsonl("rows.jsonl", rows), recipe="trainer", run_name="flat")
    assert distance("trainer_output", model.state_dict()) < 1e-5


def test_our_parts_on_a_stock_trainer(base, tokenizer):
    rows = [{"input_ids": row} for row in id_rows(16)]
    model = support.tiny_model("llama", vocab_size=len(tokenizer))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    callbacks = [
        hf_clm.ThroughputCallback(), hf_clm.EpochExportCallback(), hf_clm.EvalLoggingCallback(),
        hf_clm.MetricsFileCallback(),
        hf_clm.ProgressBarCallback(), hf_clm.SampleCallback(["the"], 3), hf_clm.SpikeGuardCallback(),
        hf_clm.StopSignalCallback(),
    ]  # fmt: skip
    args = TrainingArguments("out", num_train_epochs=2, eval_strategy="epoch", logging_steps=1, use_cpu=True)
    Trainer(
        model,
        args,
        hf_clm.ClmCollator(),
        rows,
        rows,
        tokenizer,
        callbacks=callbacks,
        optimizers=(optimizer, hf_clm.OneCycleLinear(optimizer, 4)),
    ).train()
    assert logged("out", "train/learning_rate")[:2] == pytest.approx([4e-5, 1e-3])
    assert logged("out", "train/tokens")[-1] == 2 * sum(len(row["input_ids"]) for row in rows)
    assert distance("out/epoch-2", model.state_dict()) == 0
    assert len(support.lines("out", "samples.jsonl")) == 2


def test_clm_trainer_on_its_own(settings, base):
    hf_clm.train(settings)
    rows, held = (datasets.Dataset.from_dict({"input_ids": ids}) for ids in (id_rows(50), id_rows(7, seed=1)))
    args = hf_clm.ClmTrainingArguments(
        **{**without(settings, "model_name_or_path", "train_file", "validation_file"), "output_dir": "alone"}
    )
    trainer = hf_clm.ClmTrainer(
        AutoModelForCausalLM.from_pretrained(base),
        args,
        train_dataset=rows,
        eval_dataset=held,
        compute_metrics=lambda p: {"rows": len(p.label_ids)},
    )
    before = trainer.evaluate()
    assert (
        before["eval_loss"] == pytest.approx(support.mean_loss(base, id_rows(7, seed=1)), abs=1e-5)
        and before["eval_rows"] == 7
    )
    trainer.train()
    trainer.save_model("saved")
    assert distance("saved", "out") < 1e-5


def test_objects_from_python_and_twice_in_one_process(text_settings, text_base, tokenizer):
    by_name = hf_clm.train(text_settings)
    model = AutoModelForCausalLM.from_pretrained(text_base)
    sets = [datasets.Dataset.from_dict({"text": texts}) for texts in (support.texts(40), support.texts(6, seed=1))]
    rest = without(text_settings, "model_name_or_path", "train_file", "validation_file")
    by_object = hf_clm.train(
        rest,
        model=model,
        tokenizer=tokenizer,
        train_dataset=sets[0],
        eval_dataset={"held": sets[1]},
        output_dir="objects",
    )
    assert by_object.model is model and model.config.use_cache
    assert distance("out", model.state_dict()) == 0
    assert by_object.evaluate()["eval_held_loss"] == by_name.evaluate()["eval_loss"]
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
    finished = hf_clm.train(text_settings)
    assert distance("out", finished.model.state_dict()) == 0 and finished.state.global_step == by_name.state.global_step


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({"max_steps": 15}, 15),
        ({"max_steps": 15, "max_steps_caps_epochs": True}, 12),
        ({"max_steps": 5, "max_steps_caps_epochs": True}, 5),
        ({"dataloader_drop_last": False}, 14),
        ({"max_tokens": "2e2", "packing": True, "block_size": 5}, 5),
        ({"max_train_samples": 16}, 4),
        ({"max_steps": 1}, 1),
    ],
    ids=str,
)
def test_the_length_of_a_run(given, steps, settings):
    assert hf_clm.train(settings, **given).state.global_step == steps
    assert logged("out", "train/learning_rate")[-1] > 0 and support.lines("out")[-1].keys() >= {"eval/loss"}


@pytest.mark.slow
def test_weight_decay_scope(settings):
    def decayed(**given):
        groups = hf_clm.train(settings, max_steps=1, output_dir=f"out{len(given)}", **given).optimizer.param_groups
        return {p.ndim for group in groups if group["weight_decay"] for p in group["params"]}

    assert decayed() == {1, 2}
    assert decayed(weight_decay=0.1) == {2}
    assert decayed(weight_decay=0.1, weight_decay_scope="all") == {1, 2}


def test_the_best_model_is_loaded_at_the_end(settings):
    unlike = [row[::-1] for row in id_rows(7, seed=1)]
    given = {"validation_file": write_jsonl("unlike.jsonl", unlike), "learning_rate": 3e-2, "num_train_epochs": 9}
    trainer = hf_clm.train(
        settings, **given, load_best_model_at_end=True, save_total_limit=1, callbacks=[EarlyStoppingCallback(2)]
    )
    losses = logged("out", "eval/loss")
    assert trainer.state.global_step < 54 and min(losses) < losses[-1]
    assert support.mean_loss("out", unlike) == pytest.approx(min(losses), abs=1e-5)
    assert support.read("out", "all_results.json")["eval_loss"] == min(losses)
    best, last = 6 * (losses.index(min(losses)) + 1), trainer.state.global_step
    assert {path.name for path in Path("out").glob("checkpoint-*")} == {f"checkpoint-{best}", f"checkpoint-{last}"}


def test_evaluation_alone(settings, base):
    hf_clm.train(settings, do_eval=True, deepspeed=support.zero(2))
    assert support.read("out", "eval_results.json")["eval_loss"] == pytest.approx(
        support.mean_loss(base, id_rows(7, seed=1)), abs=1e-5
    )
    assert not Path("out/model.safetensors").exists()
    hf_clm.train(settings)
    before = support.contents("out")
    hf_clm.train(settings, do_eval=True, model_name_or_path="out")
    changed = {path.name for path, now in support.contents("out").items() if before[path] != now}
    assert changed == {"eval_results.json", "_hf-clm-files.jsonl"}


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({"eval_steps": 5}, [5, 10, 12]),
        ({"eval_strategy": "epoch", "eval_on_start": True}, [0, 6, 12]),
        ({"eval_strategy": "no"}, []),
        ({"eval_strategy": "no", "do_eval": True, "do_train": True}, [12]),
        ({"eval_delay": 2}, [12]),
    ],
    ids=str,
)
def test_when_it_evaluates(given, steps, settings):
    hf_clm.train(settings, **given)
    assert [line["optimizer_step"] for line in support.lines("out") if "eval/loss" in line] == steps


def test_a_run_without_a_folder_is_named_after_its_settings(settings):
    for rate in (1e-3, 1e-3, 2e-3):
        hf_clm.train(without(settings, "output_dir"), learning_rate=rate, max_steps=1)
    assert len(list(Path("runs").glob("base*-????????"))) == 2


def test_half_precision_checkpoints_train_in_float32(settings, base):
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained("half")
    for dtype, wanted in ((None, torch.float32), ("auto", torch.bfloat16)):
        hf_clm.train(settings, model_name_or_path="half", dtype=dtype, max_steps=2, output_dir=f"as-{dtype}")
        assert AutoModelForCausalLM.from_pretrained(f"as-{dtype}").dtype == wanted


@pytest.mark.slow
def test_bf16_on_the_cpu_keeps_the_tuned_path(settings):
    hf_clm.train(settings, output_dir="exact")
    trainer = hf_clm.train(settings, bf16=True)
    assert trainer.tuning.objective.head.dtype == torch.bfloat16
    assert logged("out", "train/loss") == pytest.approx(logged("exact", "train/loss"), abs=0.01)
    assert logged("out", "train/loss") != logged("exact", "train/loss")


@pytest.mark.slow
def test_fp16_with_loss_scaling_on_the_tuned_path(settings, base, monkeypatch):
    """accelerate scales the loss only on a GPU, so the CPU is given torch's own scaler."""
    hf_clm.train(settings, output_dir="exact")
    support.give_the_cpu(monkeypatch, fp16=True)
    rest = {**without(settings, "model_name_or_path", "train_file", "validation_file"), "fp16": True}
    for scale, overflows in ((2.0**10, False), (2.0**24, True)):
        rows = [{"input_ids": row} for row in id_rows(50)]
        args = hf_clm.ClmTrainingArguments(**rest)
        trainer = hf_clm.ClmTrainer(AutoModelForCausalLM.from_pretrained(base), args, train_dataset=rows)
        trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu", scale)
        trainer.train()
        assert trainer.tuning.objective.head.dtype == torch.float16
        assert (
            bool(logged("out", "train/skipped_steps")) == overflows == (trainer.accelerator.scaler.get_scale() < scale)
        )
        assert logged("out", "train/learning_rate") == logged("exact", "train/learning_rate")
        assert logged("out", "train/loss") == pytest.approx(
            logged("exact", "train/loss"), abs=0.2 if overflows else 1e-3
        )


def test_tensorboard(settings):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    hf_clm.train(settings, report_to="tensorboard")
    events = EventAccumulator(str(next(Path("out").rglob("events.out.*")))).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(logged("out", "train/loss"))


def test_the_plan_and_the_summary(settings, capsys):
    hf_clm.train(settings, validation_file={"near": settings["validation_file"]}, eval_on_start=True)
    output = capsys.readouterr().out
    for part in (
        "llama",
        "parameters",
        "8 samples",
        "float32 on cpu",
        "head loss in chunks",
        "leaves over 2 of 50",
        "adam_beta2 0.98",
        "Best epoch",
    ):
        assert part in output
    first, *_, last = logged("out", "eval/near/loss")
    assert f"{first:.4f} before → {last:.4f}" in output
    ledger = json.loads(Path("out/ledger.json").read_text())
    assert [ledger["train"][key] for key in ("documents", "tokens", "skipped")] == [50, sum(map(len, id_rows(50))), 0]
