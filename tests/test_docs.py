"""The docs' `sh`, `python` and `yaml` blocks, run as written on tiny stand-ins for the models that they name."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import hf_clm
from hf_clm.cli import main
from tests import support
from tests.data.test_preparation import CHATS

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").glob("*.md"))]
MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")


def blocks(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def example_files(text_base):
    for name in MODELS:
        shutil.copytree(text_base, name)
    for seed, name in enumerate(("notes.txt", "held.txt", "general.txt", "texts/a.txt", "web/a.txt", "code/a/b.py")):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("\n".join(support.texts(80, seed)))
    for name in ("held/web.jsonl", "held/code.jsonl"):
        support.write_jsonl(name, [{"text": text} for text in support.texts(3, 9)])
    support.write_jsonl("chats.jsonl", CHATS)
    support.write_jsonl("ids/a.jsonl", support.id_rows(16))
    common = {"model_name_or_path": MODELS[0], "train_file": "notes.txt", "per_device_train_batch_size": 4}
    Path("run.yaml").write_text(yaml.dump({**common, "run_name": "mine", "num_train_epochs": 1}))
    Path("args.json").write_text(json.dumps({**common, "evaluation_strategy": "epoch", "max_steps": 2}))
    Path("legacy.yaml").write_text(f"model_name: {MODELS[0]}\ndata_dir: ids\nbatch_size: 4\nnum_epochs: 1\n")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, example_files):
    if "runs/mine" in page.read_text():
        hf_clm.train("run.yaml")
    for language, source in blocks(page):
        if language == "python":
            exec(source, {})
        elif language == "yaml":
            hf_clm.train({"model_name_or_path": MODELS[0], **yaml.safe_load(source)}, max_steps=2)
        else:
            for line in source.replace("\\\n", " ").splitlines():
                words = shlex.split(line.replace("python -m hf_clm.run", "hf-clm train"), comments=True)
                assert words[0] == "hf-clm" and main(words[1:]) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ]
    for name in re.findall(r"(?:`|^)make ([a-z-]+)", page.read_text(), re.MULTILINE):
        assert f"\n{name}:" in (support.ROOT / "Makefile").read_text()


@pytest.mark.slow
def test_the_wheel_runs_the_quickstart_outside_the_checkout():

    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    support.finish([*pip, "--target", "site", str(support.ROOT)])
    assert Path("site/hf_clm/py.typed").exists()
    flags = ["--max_steps", "50", "--warmup_steps", "3", "--logging_steps", "5", "--max_eval_samples", "16"]
    source = "import sys, hf_clm.cli; assert '/site/' in hf_clm.__file__; sys.exit(hf_clm.cli.main())"
    output = support.finish(
        [sys.executable, "-c", source, "quickstart", *flags], PYTHONPATH=str(Path("site").absolute())
    )
    before, after = support.logged("runs/quickstart", "eval/loss")
    assert after < before - 1 and "def read(self, path):" in output
