"""hf-clm chat"""

import functools
import io
import itertools
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import hf_clm
from hf_clm import cli
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.commands import chat, chat_model
from hf_clm.system import console, disk
from tests import support, talkative
from tests.talkative import ANSWERS, chat_run  # noqa: F401

# ruff: noqa: F811 (the fixture is imported)


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def talk(monkeypatch, capsys):
    def talk(model, lines, *flags, status=0, source=io.StringIO):
        console.forget_notes()
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", source(lines) if isinstance(lines, str) else lines)
        assert cli.main(["chat", str(model), "--use_cpu", *flags]) == status
        return capsys.readouterr()

    return talk


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that the model is given."""
    seen = []
    generate = LlamaForCausalLM.generate

    def recording(self, **keywords):
        seen.append(talkative.tokenizer().decode(keywords["input_ids"][0]))
        return generate(self, **keywords)

    monkeypatch.setattr(LlamaForCausalLM, "generate", recording)
    return seen


def before_each_token(monkeypatch, action):
    forward = LlamaForCausalLM.forward

    @functools.wraps(forward)
    def hooked(self, *arguments, **keywords):
        action()
        return forward(self, *arguments, **keywords)

    monkeypatch.setattr(LlamaForCausalLM, "forward", hooked)


def test_it_answers_each_line_with_the_history_and_stops_at_the_end_of_the_turn(chat_run, talk, prompts):
    before = support.contents(chat_run)
    output = talk(chat_run, "cat\n\ndog\r\n/clear\ncat")
    assert output.out.splitlines() == [ANSWERS["cat"], ANSWERS["dog"], ANSWERS["cat"]]
    assert output.err == ""
    first = "<user>cat<end><assistant>"
    assert prompts == [first, f"{first}the cat sat<end><user>dog<end><assistant>", first]
    assert support.contents(chat_run) == before


def test_a_model_of_another_program_stops_at_its_templates_token_too(chat_run, talk):
    shutil.copytree(chat_run / "epoch-1", "theirs")
    Path("theirs/generation_config.json").unlink()
    assert talk("theirs", "cat").out == "the cat sat\n"


def test_the_answer_is_printed_while_it_is_generated(chat_run, talk, monkeypatch):
    printed = []
    before_each_token(monkeypatch, lambda: printed.append(sys.stdout.getvalue()))
    talk(chat_run, "dog")
    assert "a dog ran" in printed


def test_the_model_cannot_steer_the_terminal(chat_run, talk):
    assert talk(chat_run, "bird").out == "\\x1b[2J 東京\n"


def test_the_system_prompt_the_template_and_its_variables(chat_run, talk, prompts):
    Path("other.jinja").write_text("{{ mood }}" + talkative.TEMPLATE)
    flags = ["--system", "tree", "--chat_template", "other.jinja", "--chat_template_kwargs", '{"mood": "a"}']
    talk(chat_run, "cat", "--max_new_tokens", "1", *flags)
    assert prompts == ["a<system>tree<end><user>cat<end><assistant>"]


def test_a_seed_repeats_the_draws_and_no_seed_does_not(chat_run, talk):
    hot = ["--temperature", "50", "--max_new_tokens", "8"]
    assert talk(chat_run, "cat\ncat", *hot, "--seed", "1").out == talk(chat_run, "cat\ncat", *hot, "--seed", "1").out
    assert talk(chat_run, "cat\ncat", *hot).out != talk(chat_run, "cat\ncat", *hot).out
    assert talk(chat_run, "cat", *hot, "--top_k", "1").out == "the cat sat\n"


def test_it_says_when_an_answer_is_cut_off_and_when_the_history_outgrows_the_context(chat_run, talk, prompts):
    assert "cut off after 2 tokens. Raise --max_new_tokens" in talk(chat_run, "dog", "--max_new_tokens", "2").err

    output = talk(chat_run, "cat\n" + "dog\n" * 4, "--system", "tree")
    assert "outgrown the context of 64 tokens" in output.err
    assert prompts[-1].startswith("<system>tree<end><user>dog") and len(output.out.splitlines()) == 5

    assert "context holds 64. Shorten it" in talk(chat_run, "cat " * 70, status=2).err
    output = talk(chat_run, "cat " * 70 + "\ncat", source=Keyboard)
    assert "Shorten it" in output.err and "the cat sat" in output.out


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on_but_a_pipe_ends(chat_run, talk, prompts, monkeypatch):
    tokens = itertools.count()

    def interrupt_the_third():
        if next(tokens) == 2:
            raise KeyboardInterrupt

    before_each_token(monkeypatch, interrupt_the_third)
    assert "stopped" in talk(chat_run, "dog\ncat", source=Keyboard).err
    assert prompts[1] == "<user>dog<end><assistant>a dog<end><user>cat<end><assistant>"

    tokens = itertools.count()
    assert talk(chat_run, "dog\ncat", status=130).out == "a dog\n"


def test_undecodable_input_is_replaced(chat_run, talk, prompts):
    talk(chat_run, io.TextIOWrapper(io.BytesIO(b"cat\xff\n"), encoding="utf-8"), "--max_new_tokens", "1")
    assert prompts == ["<user>cat\ufffd<end><assistant>"]


def test_an_unfinished_run_answers_from_its_newest_checkpoint(talk):
    hf_clm.train(talkative.settings(), max_steps=4, save_steps=2)
    RunFolder(Path("out")).update(status="running")
    assert "not finished, so this is its checkpoint-4" in talk("out", "cat", "--max_new_tokens", "1").err


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "more", [{}, {"add_tokens": ["<new>"]}, {"load_in_4bit": True, "lora_modules_to_save": ["o_proj"]}]
)
def test_an_adapter_is_the_model_that_was_trained(more):
    hf_clm.train(talkative.settings() | more, lora_r=2, learning_rate=1e-2, per_device_train_batch_size=9, max_steps=2)
    merged = AutoModelForCausalLM.from_pretrained("out")
    ids = torch.tensor([[1, 5, merged.config.vocab_size - 1]])
    for folder in ("out/adapter", "out/epoch-2"):
        loaded = chat_model.load(chat._parser().parse_args([folder, "--use_cpu"]))
        torch.testing.assert_close(loaded.model(ids).logits, merged(ids).logits, rtol=0, atol=1e-5)


def test_a_run_with_a_prompt_format_gets_each_message_alone_in_that_format(talk, prompts):
    rows = [{"system": "a", "instruction": "cat", "output": "sat"}] * 2
    hf_clm.train(talkative.settings(rows), prompt_format="{system} Q: {instruction} A:", max_steps=1)
    assert "each message alone" in talk("out", "cat\ndog", "--system", "tree", "--max_new_tokens", "1").err
    assert prompts == ["tree Q: cat A:", "tree Q: dog A:"]


def test_a_model_without_a_template_continues_the_text(text_base, talk, prompts):
    assert "continues each line" in talk(text_base, "the cat", "--max_new_tokens", "1").err
    assert prompts == ["the cat"]
    assert "no place for a system prompt" in talk(text_base, "", "--system", "a", status=2).err


def test_code_in_the_folder_runs_only_when_it_is_trusted(chat_run, talk):
    shutil.copytree(chat_run / "epoch-1", "own")
    Path("own/own_code.py").write_text(
        "import pathlib, transformers\npathlib.Path('ran').touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own_code.Config", "AutoModelForCausalLM": "own_code.Model"}
    disk.write_json(
        Path("own/config.json"), support.read("own", "config.json") | {"model_type": "own", "auto_map": classes}
    )
    disk.write_json(Path("own/args.json"), support.read(chat_run, "args.json") | {"trust_remote_code": True})

    assert "trust_remote_code" in talk("own", "y\n", status=2).err
    assert not Path("ran").exists()
    assert talk("own", "cat", "--trust_remote_code").out == "the cat sat\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temperature", "-1"], "--temperature: must be a number"),
        (["--temperature", "nan"], "--temperature: must be a number"),
        (["--top_p", "2"], "at most 1"),
        (["--temperature", "0", "--top_k", "3"], "have no effect"),
        (["--chat_template_kwargs", "[]"], "must be a JSON object"),
        (["--seed", "-1"], "whole number"),
        ([], "cannot be talked to: "),
    ],
)
def test_mistakes(base, talk, flags, message):
    assert message in talk(base, "", *flags, status=2).err


@pytest.mark.slow
def test_on_a_terminal_ctrl_d_leaves(chat_run):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", "import hf_clm.cli, sys; sys.exit(hf_clm.cli.main())", "chat", str(chat_run)]

    def read_until(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 1024)

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        read_until(b"> ")
        os.write(ours, b"cat\n")
        read_until(b"the cat sat\r\n> ")
        os.write(ours, b"\x04")
        assert process.wait(timeout=60) == 0
    os.close(ours)
