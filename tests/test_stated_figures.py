"""What the plan, the summary, the report and the model card say, against what a watcher saw and what was saved."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments, get_scheduler

import hf_clm
from hf_clm.cli import main
from hf_clm.optim.description import Forecast
from hf_clm.report.page import render_report
from tests import support
from tests.callbacks.test_wandb_logging import RaiseOnce, Spike
from tests.support import id_rows, logged

HELD = id_rows(7, seed=1)
RISING = {"learning_rate": 2.0, "lr_scheduler_type": "linear", "warmup_steps": 12}


def table(output, title):
    """The last console table with this title."""
    body = output.rpartition(f"\n{title}\n")[2].partition("\n\n")[0]
    return dict(re.findall(r"^  (\S.*?)  +(.*)$", body, re.MULTILINE))


def card(folder):
    """The rows of the model card's table."""
    return dict(re.findall(r"^\| (.+?) \| (.+) \|$", Path(folder, "README.md").read_text(), re.MULTILINE))


def overview(folder):
    """The first table of the report."""
    first_table = re.search("<table>.*?</table>", render_report([Path(folder)]))[0]
    headings = re.findall("<th>(.*?)</th>", first_table)
    cells = re.findall("<td>(.*?)</td>", first_table)
    return dict(zip(headings, cells, strict=True))


def stated_rates(text):
    return {int(step): float(rate) for rate, step in re.findall(r"([\d.e-]+) at step (\d+)", text)}


class Watcher(TrainerCallback):
    """Reads the optimizer as it is about to step."""

    def __init__(self):
        self.rates = {}
        self.betas = {}

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        group = optimizer.param_groups[0]
        step = state.global_step + 1
        self.rates[step] = group["lr"]
        self.betas[step] = group.get("betas")

    def landmarks(self):
        """The rates of the first step, the peak and the last step."""
        steps = (min(self.rates), max(self.rates, key=self.rates.get), max(self.rates))
        return pytest.approx({step: self.rates[step] for step in steps}, rel=1e-3)


def check(settings, capsys):
    Path("check.json").write_text(json.dumps(settings))
    capsys.readouterr()
    assert main(["check", "check.json"]) == 0
    return capsys.readouterr().out


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("given", "optimizer"),
    [
        (
            {"lr_scheduler_kwargs": {"max_momentum": 0.9, "base_momentum": 0.8, "pct_start": 0.5, "div_factor": 4}},
            "AdamW, beta1 0.9 → 0.8 → 0.9, beta2 0.98, decay 0.01 on every parameter",
        ),
        (
            {"lr_scheduler_type": "constant", "warmup_steps": 3, "optim": "sgd", "weight_decay": 0.1},
            "SGD, decay 0.1 on matrices",
        ),
        (
            {"lr_scheduler_type": "cosine", "warmup_steps": 0.5, "recipe": "trainer"},
            "AdamW, beta1 0.9, beta2 0.999, no decay",
        ),
    ],
    ids=["onecycle", "sgd", "cosine"],
)
def test_the_recipe_is_the_one_that_ran(given, optimizer, settings, capsys):
    settings |= {**given, "max_steps": 6}
    checked = table(check(settings, capsys), "Plan")
    watcher = Watcher()
    hf_clm.train(settings, callbacks=[watcher])
    for rows in (checked, table(capsys.readouterr().out, "Plan"), card("out")):
        assert rows["Optimizer"].removesuffix(", clipped at 0.3") == optimizer
        assert stated_rates(rows["Schedule"]) == watcher.landmarks()
    if watcher.betas[1]:
        betas = [watcher.betas[step][0] for step in stated_rates(checked["Schedule"])]
        without_repeats = [beta for beta, _ in itertools.groupby(f"{beta:.4g}" for beta in betas)]
        assert " → ".join(without_repeats) in optimizer


@pytest.mark.parametrize("name", ["linear", "constant_with_warmup", "inverse_sqrt", "onecycle"])
def test_the_peak_of_a_long_schedule_is_found_without_moving_it(name):
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=1e-3)
    if name == "onecycle":
        scheduler = hf_clm.OneCycleLinear(optimizer, 5000)
    else:
        scheduler = get_scheduler(name, optimizer, num_warmup_steps=337, num_training_steps=5000)
    course = Forecast(optimizer, scheduler, 0).until(5000)
    rates = []
    for _ in range(5000):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    steps = (1, rates.index(max(rates)) + 1, 5000)
    assert [update[:2] for update in course] == [(step, rates[step - 1]) for step in steps]


def test_deepspeeds_schedulers_are_read_as_its_engine_steps_them():
    from deepspeed.runtime.lr_schedules import WarmupDecayLR

    optimizer = torch.optim.AdamW([torch.zeros(1)])
    scheduler = WarmupDecayLR(optimizer, total_num_steps=20, warmup_min_lr=1e-5, warmup_max_lr=1e-3, warmup_num_steps=5)
    rates = []
    forecasts = []
    for done in range(20):
        forecasts.append(Forecast(optimizer, scheduler, done).until(20))
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    for done, course in enumerate(forecasts):
        assert [update.rate for update in course] == [rates[done], max(rates[done:]), rates[-1]]
        assert rates[course.peak.step - 1] == course.peak.rate


@pytest.mark.slow
@pytest.mark.parametrize(("name", "jumps"), [("onecycle", True), ("cosine", True), ("inverse_sqrt", False)])
def test_a_run_that_is_made_longer_announces_its_jump(name, jumps, settings, capsys):
    settings |= {"lr_scheduler_type": name, "warmup_steps": 1, "logging_strategy": "no"}
    watcher = Watcher()
    hf_clm.train(settings, max_steps=4, callbacks=[watcher])
    checked = check({**settings, "max_steps": 8}, capsys)
    hf_clm.train(settings, max_steps=8, callbacks=[watcher])
    around_the_jump = {4: watcher.rates[4], 5: watcher.rates[5]} if jumps else {}
    expected = pytest.approx(around_the_jump, rel=1e-3)
    for output in (checked, capsys.readouterr().out):
        assert stated_rates("".join(re.findall("learning rate jumps.*", output))) == expected
        planned = stated_rates(table(output, "Plan")["Schedule"])
        assert planned == pytest.approx({step: watcher.rates[step] for step in (5, 8)}, rel=1e-3)
    assert stated_rates(card("out")["Schedule"].partition("resuming")[2]) == expected


def test_a_plain_resume_announces_no_jump_and_a_released_checkpoint_does(capsys):
    shutil.copytree(support.ROOT / "tests/release/format-1", ".", dirs_exist_ok=True)
    settings = support.read("out", "args.json")
    assert "jumps" not in check(settings, capsys)
    before = logged("out", "train/learning_rate")[3]
    assert f"jumps from {before:.4g} at step 4" in check({**settings, "num_train_epochs": 9}, capsys)


def test_the_planned_tokens_are_those_that_are_trained_on(settings, capsys):
    rows = support.write_jsonl("even.jsonl", id_rows(10, shortest=5, longest=5))
    hf_clm.train(settings, train_file=rows, dataloader_drop_last=False)
    output = capsys.readouterr().out
    assert table(output, "Plan")["Steps"].endswith("), 100 tokens in all")
    assert "100 tokens" in table(output, "Finished")["Trained"] and card("out")["Tokens seen"] == "100"


@pytest.mark.slow
def test_the_best_epoch_is_the_best_of_all_epochs(settings, capsys):
    hf_clm.train(settings, **RISING, eval_on_start=True)
    summary = table(capsys.readouterr().out, "Finished")
    before = support.mean_loss(settings["model_name_or_path"], HELD)
    first = support.mean_loss("out/epoch-1", HELD)
    second = support.mean_loss("out/epoch-2", HELD)
    assert before < first < second
    assert summary["Best epoch"].endswith(f"epoch-1, with eval/loss {first:.4f}")
    assert summary["Best score"] == f"eval/loss {before:.4f} before training"

    # Only the last epoch is scored, and it is the worst.
    hf_clm.train(settings, **RISING, eval_steps=5, output_dir="by-steps")
    summary = table(capsys.readouterr().out, "Finished")
    assert "Best epoch" not in summary and summary["eval/loss"].endswith("(worse)")
    assert summary["Best score"].startswith(f"eval/loss {min(logged('by-steps', 'eval/loss')):.4f} at step")


def test_everything_describes_the_best_model_when_that_is_saved(settings, capsys):
    given = {**RISING, "learning_rate": 0.3, "eval_steps": 1, "save_steps": 3, "max_steps": 6}
    trainer = hf_clm.train(settings, **given, load_best_model_at_end=True)
    summary = table(capsys.readouterr().out, "Finished")
    saved = support.mean_loss("out", HELD)
    assert trainer.state.global_step == 6 and support.distance("out", "out/checkpoint-4") == 0
    assert summary["eval/loss"].endswith(f"{saved:.4f} at step 4") and "step 4" in summary["Model"]
    assert support.read("out", "eval_results.json")["eval_loss"] == pytest.approx(saved)
    assert float(overview("out")["evaluation loss"]) == float(card("out")["eval/loss"]) == round(saved, 4)
    assert card("out")["Steps"] == "4 (epoch 0.667)"
    assert card("out")["Tokens seen"] == str(logged("out", "train/tokens")[3])
    shutil.rmtree("out/checkpoint-4")
    trainer.save_model("again")
    assert (card("again")["Steps"], card("again")["eval/loss"]) == ("4", f"{saved:.4f}")


def test_lora_is_named_and_counted(settings, capsys):
    hf_clm.train(settings, lora_r=2, lora_target_modules=["q_proj", "up_proj"], max_steps=6)
    plan = table(capsys.readouterr().out, "Plan")
    whole = f"{AutoModelForCausalLM.from_pretrained('out').num_parameters():,} parameters"
    trained = sum(weight.numel() for weight in load_file("out/epoch-1/adapter_model.safetensors").values())
    adapters = f"LoRA of rank 2, alpha 4, dropout 0, on q_proj, up_proj; {trained:,} trained parameters"
    assert plan["Model"].endswith(whole) and plan["Adapters"] == adapters
    for folder, where in (("out", "merged"), ("out/epoch-1", "saved alone")):
        assert whole in card(folder)["Architecture"] and card(folder)["Adapters"].startswith(f"{adapters}, {where}")


@pytest.mark.slow
def test_an_omitted_step_counts_no_tokens_and_no_loss(settings, capsys):
    rows = support.write_jsonl("even.jsonl", id_rows(32, shortest=5, longest=5))
    given = {"train_file": rows, "max_steps": 4, "spike_guard": "rollback"}
    hf_clm.train(settings, **given, callbacks=[RaiseOnce(4, Spike(4, "planted"))])
    output = capsys.readouterr().out
    losses = logged("out", "train/loss")[:3]
    assert card("out")["Tokens seen"] == overview("out")["tokens"] == str(3 * 8 * 5)
    assert "step 4/4: no data" in output and "not finite" not in output
    assert support.read("out", "train_results.json")["train_loss"] == pytest.approx(sum(losses) / 3)
    assert "a rollback passed over: 1." in render_report([Path("out")])


class StopAtStep3(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 3


def test_a_stream_that_a_callback_ends_between_logs(settings, capsys):
    rows = support.write_jsonl("even.jsonl", id_rows(50, shortest=5, longest=5))
    hf_clm.train(settings, train_file=rows, streaming=True, max_steps=9, logging_steps=2, callbacks=[StopAtStep3()])
    assert table(capsys.readouterr().out, "Finished")["Trained"].startswith("3 of 9 steps")
    assert logged("out", "train/tokens") == [80, 120]
    assert [overview("out")[key] for key in ("state", "steps", "tokens")] == ["finished early, of 9 steps", "3", "120"]
    assert [card("out")[key] for key in ("Steps", "Tokens seen", "Data")] == ["3", "120", "even.jsonl (streamed)"]


def test_the_report_of_an_evaluation_and_of_small_numbers():
    support.write_jsonl("out/metrics.jsonl", [{"optimizer_step": 0, "eval/loss": 2e-5, "eval/perplexity": 1.00002}])
    Path("out/args.json").write_text('{"do_train": false}')
    before = support.contents(".")
    shown = overview("out")
    assert [shown[key] for key in ("state", "evaluation loss", "perplexity")] == ["evaluation only", "2e-05", "1"]
    assert support.contents(".") == before


@pytest.mark.parametrize("kind", [Trainer, hf_clm.ClmTrainer], ids=["stock", "ours"])
def test_the_card_describes_an_optimizer_of_the_users_own(kind):
    model = support.tiny_model("llama")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.7)
    kind(
        model,
        TrainingArguments("out", num_train_epochs=1, lr_scheduler_type="cosine", use_cpu=True),
        data_collator=hf_clm.ClmCollator(),
        train_dataset=[{"input_ids": row} for row in id_rows(16)],
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)),
        callbacks=[hf_clm.EpochExportCallback()],
    ).train()
    assert card("out/epoch-1")["Optimizer"] == "SGD, momentum 0.7, no decay"
    assert card("out/epoch-1")["Schedule"] == "LambdaLR, 0.5 at step 1, down to 0.25 at step 2"
