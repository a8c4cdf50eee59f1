"""The options for chats take text that a shell, JSON and YAML would each like to read in their own way."""

import json
from pathlib import Path

import pytest

from hf_clm.config import flags, reference
from hf_clm.config.layer import Layer, kind_of_key
from hf_clm.config.registry import all_options

RENAMING = {"instruction": "question", "output": "answer"}


def of_flags(*words):
    line = flags.split(words, kind_of_key, lambda *_: True)
    layer = Layer()
    for flag in line.flags:
        layer.add(flag.name, flag.value, origin=f"--{flag.name}")
    return layer, line


def of_file(name, text):
    Path(name).write_text(text)
    layer = Layer()
    layer.add_file(Path(name), top=Layer())
    return layer


@pytest.mark.parametrize(
    ("words", "value"),
    [
        (["--packing", "whole"], "whole"),
        (["--packing"], True),
        (["--packing", "False"], False),
        (["--columns", json.dumps(RENAMING)], RENAMING),
        (["--columns", "instruction=question,output=answer"], RENAMING),
        (["--columns", "{instruction: question, output: answer}"], RENAMING),
        (["--columns", "prompt=1.10, completion=Yes, or no"], {"prompt": "1.10", "completion": "Yes, or no"}),
        (["--columns", '{"prompt": "true"}'], {"prompt": "true"}),
        (["--columns", "images=null"], {"images": None}),
        (["--add_tokens", "<tool>", "[X]", "a,b"], ["<tool>", "[X]", "a,b"]),
        (["--add_tokens", "[1]"], ["[1]"]),
        (["--add_tokens", "{}"], ["{}"]),
        (["--add_tokens", '["--a", "b"]'], ["--a", "b"]),
        (["--freeze", "*.layers.[0-3].*", "lm_head.*"], ["*.layers.[0-3].*", "lm_head.*"]),
        (["--freeze", "[lm]*"], ["[lm]*"]),
        (["--prompt_format", "{instruction}"], "{instruction}"),
        (["--prompt_format", "Q: {instruction} A: ${price}"], "Q: {instruction} A: ${price}"),
        (["--chat_template_kwargs", "enable_thinking=false,tone=dry"], {"enable_thinking": False, "tone": "dry"}),
        (["--chat_template_kwargs", "{day: 2024-01-02, n: 3}"], {"day": "2024-01-02", "n": 3}),
        (["--chat_template_kwargs", '{"version": "1.10"}'], {"version": "1.10"}),
        (["--peft_config", '{"peft_type": "LORA", "r": 4}'], {"peft_type": "LORA", "r": 4}),
        (["--peft_config", "ia3.yaml"], "ia3.yaml"),
    ],
    ids=str,
)
def test_a_flag_with_the_settings_file_after_it(words, value):
    Path("run.yaml").write_text("seed: 1")
    layer, line = of_flags(*words, "run.yaml")
    assert layer.problems + line.problems == []
    assert layer.values == {words[0].removeprefix("--"): value}
    assert line.file == Path("run.yaml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--columns", "question"], '--columns must be a mapping, not "question"'),
        (["--columns", "{a: [}"], "--columns must be a mapping"),
        (["--columns", '{"a": }'], "--columns is malformed JSON"),
        (["--columns", "output=a,output=b"], "--columns has output twice"),
        (["--packing", "hole"], "Did you mean 'whole'?"),
    ],
    ids=str,
)
def test_a_wrong_flag(words, message):
    [problem] = of_flags(*words)[0].problems
    assert message in problem


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("prompt_format: 'é ${seed} ${ {a}'", "é ${seed} ${ {a}"),
        ("prompt_format: |\n  Costs ${price}\n  A:", "Costs ${price}\nA:\n"),
        ("chat_template: '${{ price }}'", "${{ price }}"),
        ("chat_template: ${seed}.jinja", "1.jinja"),
        ("add_tokens: ['${', <tool>]", ["${", "<tool>"]),
        ("chat_template_kwargs: {unit: '${x}', version: '2'}", {"unit": "${x}", "version": "2"}),
    ],
    ids=str,
)
def test_yaml_leaves_text_for_the_model_as_it_is(text, value):
    layer = of_file("run.yaml", f"seed: 1\n{text}\nrun_name: run-${{seed}}\n")
    assert layer.problems == []
    assert layer.values == {"seed": 1, text.partition(":")[0]: value, "run_name": "run-1"}


def test_a_field_of_a_prompt_is_not_taken_for_a_variable_of_the_file():
    [problem] = of_file("run.yaml", "prompt_format: ${price}\nprice: 3\n").problems
    assert "unknown key 'price'" in problem


def test_a_prompt_format_that_yaml_reads_as_a_mapping():
    [problem] = of_file("run.yaml", "prompt_format: {instruction}\n").problems
    assert "put it in quotes" in problem


def test_help_lists_each_option_once():
    listed = [line.split()[0] for line in reference.help_text("train").splitlines() if line.startswith("  --")]
    assert [name for name in all_options() if listed.count(f"--{name}") != 1] == []
