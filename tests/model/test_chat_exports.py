"""The exports of a run on chats stop at the end of their turn, and say how to talk to them."""

import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer, GenerationConfig, pipeline

import hf_clm
from hf_clm.model.chat_format import ChatFormat
from hf_clm.system import disk
from tests import support, talkative
from tests.talkative import END_OF_TURN, chat_run  # noqa: F401


def stop_tokens(folder):
    ids = GenerationConfig.from_pretrained(folder).eos_token_id
    return AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(ids)


def run_the_cards_example(folder, monkeypatch, capsys):
    (code,) = re.findall(r"^```python\n(.*?)^```$", Path(folder, "README.md").read_text(), flags=re.S | re.M)
    monkeypatch.chdir(folder)
    capsys.readouterr()
    variables = {}
    exec(code.replace("max_new_tokens=256", "max_new_tokens=8"), variables)
    return variables["tokenizer"].decode(variables["inputs"]["input_ids"][0]), capsys.readouterr().out


def test_every_export_and_sample_stops_at_the_templates_token(chat_run):  # noqa: F811
    for folder in (chat_run, chat_run / "epoch-1", max(chat_run.glob("checkpoint-*"))):
        assert stop_tokens(folder) == ["<|endoftext|>", END_OF_TURN]
    (reply,) = pipeline("text-generation", str(chat_run))([{"role": "user", "content": "cat"}], do_sample=False)
    assert reply["generated_text"][-1]["content"] == talkative.ANSWERS["cat"]
    assert support.lines(chat_run, "samples.jsonl")[-1]["text"] == talkative.ANSWERS["cat"]


@pytest.mark.parametrize("adapters", [{}, {"lora_r": 2}])
def test_a_given_template_and_its_variables_reach_the_exports_and_their_cards(adapters, monkeypatch, capsys):
    settings = talkative.settings(template=None) | adapters | {"max_train_samples": 8, "num_train_epochs": 1}
    Path("given.jinja").write_text("{{ mood }}" + talkative.TEMPLATE)
    hf_clm.train(settings, chat_template="given.jinja", chat_template_kwargs={"mood": "a\n```\n<b>"})
    for folder in [Path(name).absolute() for name in ("out", "out/epoch-1", "out/adapter") if Path(name).exists()]:
        assert AutoTokenizer.from_pretrained(folder).chat_template.startswith("{{ mood }}")
        assert stop_tokens(folder) == ["<|endoftext|>", END_OF_TURN]
    prompt, _ = run_the_cards_example(Path("out/epoch-1").absolute(), monkeypatch, capsys)
    assert prompt == f"a\n```\n<b><user>Hello!{END_OF_TURN}<assistant>"


def test_a_run_on_text_leaves_the_generation_config_and_the_card_as_they_were():
    rows = [{"text": text} for text in support.texts(8)]
    hf_clm.train(talkative.settings(rows), max_steps=1, lora_r=2)
    assert GenerationConfig.from_pretrained("out").eos_token_id == 0
    assert ChatFormat.stored_in(GenerationConfig.from_pretrained("out")) is None
    assert not Path("out/adapter/generation_config.json").exists()
    assert "hf-clm chat" not in Path("out/README.md").read_text()


def test_a_published_generation_config_keeps_its_tokens_and_its_quirks():
    settings = talkative.settings()
    published = {"eos_token_id": [7, 9], "temperature": 0.6, "pad_token_id": -1, "_from_model_config": True}
    disk.write_json(Path("base/generation_config.json"), published)
    hf_clm.train(settings, max_steps=1, lora_r=2)
    for folder in ("out", "out/adapter"):
        config = GenerationConfig.from_pretrained(folder)
        assert set(config.eos_token_id) == {7, 9, 0, talkative.tokenizer().convert_tokens_to_ids(END_OF_TURN)}
        assert (config.temperature, config.pad_token_id) == (0.6, -1)
        assert ChatFormat.stored_in(config) == ChatFormat()


def test_the_routers_logits_that_training_turned_on_are_off_in_the_export(settings):
    support.tiny_model("mixtral").save_pretrained("experts")
    trainer = hf_clm.train(settings, model_name_or_path="experts", router_aux_loss_coef=0.01, max_steps=1)
    assert trainer.model.config.output_router_logits
    assert not support.read("out", "config.json")["output_router_logits"]


def test_eos_token_reaches_the_tokenizer_and_both_configs():
    rows = [{"text": text} for text in support.texts(8)]
    hf_clm.train(talkative.settings(rows), max_steps=1, eos_token=END_OF_TURN)
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert tokenizer.eos_token == END_OF_TURN
    assert support.read("out", "config.json")["eos_token_id"] == tokenizer.eos_token_id
    assert END_OF_TURN in stop_tokens("out")


@pytest.mark.parametrize(
    ("row", "options", "wanted"),
    [
        (
            {"instruction": "a", "input": "b", "output": "c"},
            {"prompt_format": "{input}Q: {instruction}\nA:"},
            "Q: Hello!\nA:",
        ),
        (
            {"topic": "a", "question": "b", "answer": "c"},
            {"prompt_format": "{{{topic}}} {question}=", "columns": {"instruction": "question", "output": "answer"}},
            "{} Hello!=",
        ),
        ({"prompt": "a", "completion": "b"}, {}, "Hello!"),
        (
            {"prompt": [{"role": "user", "content": "a"}], "completion": [{"role": "assistant", "content": "b"}]},
            {},
            f"<user>Hello!{END_OF_TURN}<assistant>",
        ),
    ],
)
def test_the_model_is_prompted_as_its_rows_were(row, options, wanted, monkeypatch, capsys):
    hf_clm.train(talkative.settings([row] * 8) | options, max_steps=1)
    chat_format = ChatFormat.stored_in(GenerationConfig.from_pretrained("out"))
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert tokenizer.decode(chat_format.prompt_ids([{"role": "user", "content": "Hello!"}], tokenizer)) == wanted
    assert run_the_cards_example("out", monkeypatch, capsys)[0] == wanted


def test_a_trained_format_from_a_later_release_is_refused():
    config = GenerationConfig()
    ChatFormat().store_in(config)
    config.hf_clm_chat_format["format_version"] += 1
    with pytest.raises(hf_clm.UserError, match="from a later hf-clm"):
        ChatFormat.stored_in(config)
