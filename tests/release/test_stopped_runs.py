"""A run that a release stopped ends as that release's uninterrupted run did, and tokenizes nothing again."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import hf_clm
from tests import support
from tests.release import observe
from tests.release.compare import assert_keeps

RUNS = [
    pytest.param(release, name, run, id=f"{release.name} {name}")
    for release in sorted(observe.HERE.glob("stopped-by-*"))
    for name, run in observe.read_json(release / "facts.json").items()
]


def stored_tokens():
    """Without the indexes, which gain checksums when an old store is first opened."""
    return {path: path.read_bytes() for path in Path("cache").rglob("*.arrow")}


def expected_outcome(release, name):
    run = observe.read_json(release / "facts.json")[name]
    if (release.name, name) == ("stopped-by-2e4a44f", "rolled-back"):
        # 2e4a44f counted the tokens of an omitted step's stand-in rows, and the next release corrected that.
        stand_in_tokens = 4
        run["state"]["tokens"] -= stand_in_tokens
        for line in run["metrics.jsonl"][1:]:
            line["train/tokens"] -= stand_in_tokens
    return {"metrics.jsonl": run["metrics.jsonl"], "state": run["state"]}


@pytest.mark.parametrize(("release", "name", "run"), RUNS)
def test_the_same_settings_continue_it(release, name, run, capsys):
    observe.copy_inputs()
    shutil.copytree(release / "cache", "cache")
    shutil.copytree(release / run["folder"], run["folder"])
    tokens_before = stored_tokens()

    trainer = hf_clm.train(run["settings"])

    assert trainer.args.output_dir == run["folder"]
    output = capsys.readouterr().out
    assert "resuming after step 3" in output
    has_former_tokens = release.name == "stopped-by-50cfd6e" and name != "plain-chats"
    assert output.count("continues on the tokens that it began with") == has_former_tokens
    assert tokens_before and stored_tokens() == tokens_before
    assert support.distance(release / "expected" / name, run["folder"]) < 1e-5
    found = observe.outcome(run["folder"], last_step=run["settings"]["max_steps"])
    assert_keeps(found, expected_outcome(release, name))


def test_a_continued_run_exports_the_template_that_it_began_with_and_a_new_run_gets_the_start_token():
    release = observe.HERE / "stopped-by-50cfd6e"
    run = observe.read_json(release / "facts.json")["start-token"]
    observe.copy_inputs()
    shutil.copytree(release / "cache", "cache")
    shutil.copytree(release / run["folder"], run["folder"])
    for trainer, has_start_token in (
        (hf_clm.train(run["settings"]), False),
        (hf_clm.train(run["settings"], run_name="new"), True),
    ):
        tokenizer = AutoTokenizer.from_pretrained(trainer.args.output_dir)
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": "the cat"}])["input_ids"]
        assert (prompt[0] == tokenizer.bos_token_id) == has_start_token
        assert (trainer.train_dataset[0]["input_ids"][0] == tokenizer.bos_token_id) == has_start_token
