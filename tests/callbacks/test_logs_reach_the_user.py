import contextlib
import os
import re
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hf_clm
from hf_clm.system.metric_names import public_names
from tests import support


def scrollback(written):
    """The lines that are left once a terminal has obeyed the carriage returns and the moves up."""
    lines = [""]
    row = 0
    column = 0
    for piece in re.split(r"(\r|\n|\x1b\[A)", written):
        if piece == "\r":
            column = 0
        elif piece == "\x1b[A":
            row -= 1
        elif piece == "\n":
            row += 1
            if row == len(lines):
                lines.append("")
        else:
            lines[row] = lines[row][:column].ljust(column) + piece + lines[row][column + len(piece) :]
            column += len(piece)
    return [line.rstrip() for line in lines]


def read_all(descriptor):
    data = b""
    with contextlib.suppress(OSError):  # This is how Linux says that the other end has closed.
        while chunk := os.read(descriptor, 65536):
            data += chunk
    os.close(descriptor)
    return data.decode()


def test_each_loss_stays_in_a_terminals_scrollback(settings):
    screen, program = os.openpty()
    termios.tcsetwinsize(program, (24, 120))
    with ThreadPoolExecutor(1) as reader:
        written = reader.submit(read_all, screen)
        with (
            open(program, "w", encoding="utf-8") as terminal,
            contextlib.redirect_stdout(terminal),
            contextlib.redirect_stderr(terminal),
        ):
            hf_clm.train(settings, max_steps=4, eval_steps=2)
    lines = scrollback(written.result())
    kept = re.findall(r"^step \d/4: loss ([\d.]+), .* rate \S+$", "\n".join(lines), re.MULTILINE)
    assert kept == [f"{loss:.4f}" for loss in support.logged("out", "train/loss")]
    assert sum("Training:" in line for line in lines) == 1


def test_tensorboard_gets_every_metric(settings):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows = support.write_jsonl("even.jsonl", support.id_rows(50, 5, 5))
    hf_clm.train(settings, train_file=rows, report_to="tensorboard", max_steps=3)
    events = EventAccumulator(str(next(Path("out").rglob("events.out.*")))).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/tokens")] == [(1, 40), (2, 80), (3, 120)]
    for name in support.lines("out")[0].keys() - {"optimizer_step", "train/epoch"}:
        assert [event.value for event in events.Scalars(name)] == pytest.approx(support.logged("out", name))


def test_our_speed_is_not_replaced_by_trainers():
    logs = {"loss": 1.0, "tokens_per_second": 9.0, "train_tokens_per_second": 2.0}
    assert public_names(logs, 1)["train/tokens_per_second"] == 9.0
