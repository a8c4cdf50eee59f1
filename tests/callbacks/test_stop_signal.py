import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from transformers import Trainer, TrainerCallback, TrainingArguments

import hf_clm
from hf_clm.checkpoints.state import stopped_by
from tests import support
from tests.support import distance, logged


class Send(TrainerCallback):
    """Sends this process a signal when the step begins."""

    def __init__(self, step, number):
        self.step = step
        self.number = number

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), self.number)


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    """Under nohup, or in a shell's background, the tests would inherit ignored signals."""
    on_hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    on_interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGHUP, on_hangup)
    signal.signal(signal.SIGINT, on_interrupt)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("number", "status", "step", "given"),
    [
        (signal.SIGTERM, 143, 4, {}),
        (signal.SIGINT, 130, 6, {}),
        (signal.SIGUSR1, 143, 12, {}),
        (signal.SIGHUP, 129, 4, {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}),
        (signal.SIGTERM, 143, 8, {"eval_steps": 4, "save_strategy": "best", "greater_is_better": True}),
        (signal.SIGTERM, 143, 9, {"eval_steps": 4, "load_best_model_at_end": True, "save_total_limit": 1}),
    ],
    ids=str,
)
def test_a_signal_saves_and_the_resume_makes_up_the_rest(number, status, step, given, settings):
    hf_clm.train(settings, **given, output_dir="whole")
    handler = signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        hf_clm.train(settings, **given, callbacks=[Send(step, number)])
    assert stop.value.code == status
    assert signal.getsignal(number) == handler
    assert Path(f"out/checkpoint-{step}").is_dir()
    assert not Path("out/model.safetensors").exists()
    assert Path("out/epoch-1").exists() == (step > 6)
    hf_clm.train(settings, **given)
    for name in ("", "epoch-1", "epoch-2"):
        assert distance(f"out/{name}", f"whole/{name}") == 0
    for metric in ("optimizer_step", "train/loss", "eval/loss"):
        assert logged("out", metric) == logged("whole", metric)


def test_under_nohup_a_closed_terminal_changes_nothing(settings):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert hf_clm.train(settings, callbacks=[Send(4, signal.SIGHUP)]).state.global_step == 12
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["os.pipe", "os.openpty"])
def test_a_closed_output_saves_whoever_prints_next(output, settings):
    source = f"""
reader, writer = {output}()
os.dup2(writer, 1), os.dup2(writer, 2)

class Closes(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2:
            os.close(reader)
            print("the user's own line", flush=True)

hf_clm.train(settings, callbacks=[Closes()])
"""
    support.forked({**settings, "disable_tqdm": True}, 0, support.script(source), status=141)
    assert Path("out/checkpoint-3/manifest.json").exists()


def test_max_minutes(settings):
    assert hf_clm.train(settings, max_minutes=1e-6).state.global_step == 1
    assert hf_clm.train(settings, max_minutes=1e-6).state.global_step == 2
    assert hf_clm.train(settings, max_minutes=60).state.global_step == 12


def test_the_cause_of_a_stop_holds_for_one_start_on_a_stock_trainer():
    args = TrainingArguments("out", max_steps=2, use_cpu=True)
    rows = [{"input_ids": row, "labels": row} for row in support.id_rows(16, shortest=5, longest=5)]
    callbacks = [hf_clm.StopSignalCallback(), Send(1, signal.SIGUSR1)]
    trainer = Trainer(support.tiny_model("llama"), args, train_dataset=rows, callbacks=callbacks)
    trainer.train()
    assert (trainer.state.global_step, trainer.state.stopped_by) == (1, "SIGUSR1")
    assert "SIGUSR1" not in Path("out/checkpoint-1/trainer_state.json").read_text()
    trainer.train(resume_from_checkpoint=True)
    assert (trainer.state.global_step, stopped_by(trainer.state)) == (2, None)


def has_logged():
    metrics = Path("out/metrics.jsonl")
    return metrics.exists() and metrics.stat().st_size > 0


def wait_for_training(process):
    while not has_logged():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "number"), [("launcher", signal.SIGTERM), ("rank", signal.SIGUSR1)])
def test_all_ranks_stop_together(target, number, settings):
    settings |= {"num_train_epochs": 1000, "dataloader_num_workers": 1, "disable_tqdm": True}
    with support.started(support.command(settings, 2)) as process:
        wait_for_training(process)
        launcher = psutil.Process(process.pid)
        receiver = launcher if target == "launcher" else launcher.children()[-1]
        receiver.send_signal(number)
        output = process.communicate(timeout=90)[0]
    assert output.count(f"Stopped by {number.name}") == 1
    assert Path(f"out/checkpoint-{logged('out', 'optimizer_step')[-1]}/rng_state_1.pth").exists()
    if target == "rank":
        assert "exitcode  : 143" in output


@pytest.mark.slow
def test_a_second_ctrl_c_exits_at_once(settings):
    source = """
from tests.callbacks.test_stop_signal import Send
hf_clm.train(settings, callbacks=[Send(2, signal.SIGINT), Send(2, signal.SIGINT)])
"""
    assert "Ctrl-C again" in support.forked(settings, 0, support.script(source), status=130)
    assert not list(Path("out").glob("checkpoint-*"))
