"""The docs' examples, run as written on tiny stand-ins for the models that they name, and all that the docs name."""

import doctest
import io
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
from tests.speed.test_pretrained import downloaded

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").glob("*.md"))]
WALK = support.ROOT / "docs/one-step.md"
STUDY = support.ROOT / "docs/study.md"
ABOUT_THE_CODE = [page for page in PAGES if page.name in ("contributing.md", "glossary.md", "one-step.md")]
MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")


def anchor_of(title):
    """As GitHub makes it."""
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def name_of(page):
    return page.name


def blocks(page, languages="sh|python|yaml"):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def quoted(page, pattern):
    """What the page has between backticks, if it is of this form."""
    return re.findall(f"`({pattern})`", page.read_text())


def run_line(line, monkeypatch):
    """A command of ours, perhaps after `echo TEXT |`."""
    words = shlex.split(line.replace("python -m hf_clm.run", "hf-clm train"), comments=True)
    if words[0] == "echo":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{words[1]}\n".encode())))
        words = words[3:]
    assert words[0] == "hf-clm" and main(words[1:]) == 0, line


@pytest.fixture
def example_files(text_base):
    for name in MODELS:
        shutil.copytree(text_base, name)
    Path(MODELS[-1], "chat_template.jinja").write_text(support.UNTAGGED_TEMPLATE)
    for seed, name in enumerate(("notes.txt", "held.txt", "general.txt", "texts/a.txt", "web/a.txt", "code/a/b.py")):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("\n".join(support.texts(80, seed)))
    for name in ("held/web.jsonl", "held/code.jsonl"):
        support.write_jsonl(name, [{"text": text} for text in support.texts(3, 9)])
    support.write_jsonl("chats.jsonl", CHATS)
    pairs = [[turn["content"] for turn in chat["messages"]] for chat in CHATS]
    support.write_jsonl("alpaca.jsonl", [{"instruction": asked, "input": "", "output": told} for asked, told in pairs])
    turns = [[{"from": "human", "value": asked}, {"from": "gpt", "value": told}] for asked, told in pairs]
    support.write_jsonl("sharegpt.jsonl", [{"conversations": chat} for chat in turns])
    support.write_jsonl("ids/a.jsonl", support.id_rows(16))
    common = {"model_name_or_path": MODELS[0], "train_file": "notes.txt", "per_device_train_batch_size": 4}
    Path("run.yaml").write_text(yaml.dump({**common, "run_name": "mine", "num_train_epochs": 1}))
    Path("args.json").write_text(json.dumps({**common, "evaluation_strategy": "epoch", "max_steps": 2}))
    Path("legacy.yaml").write_text(f"model_name: {MODELS[0]}\ndata_dir: ids\nbatch_size: 4\nnum_epochs: 1\n")


def run_examples(page, monkeypatch):
    """A YAML block that begins with a file's name is saved under it, and any other is trained with."""
    for language, source in blocks(page):
        if language == "python":
            exec(source, {})
        elif named := re.match(r"# (\S+\.yaml)\n", source):
            Path(named[1]).write_text(source)
        elif language == "yaml":
            hf_clm.train({"model_name_or_path": MODELS[0], **yaml.safe_load(source)}, max_steps=2)
        else:
            for line in source.replace("\\\n", " ").splitlines():
                run_line(line, monkeypatch)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page not in (WALK, STUDY)], ids=name_of)
def test_the_examples_run(page, example_files, monkeypatch):
    if "runs/mine" in page.read_text():
        hf_clm.train("run.yaml")
    run_examples(page, monkeypatch)


@pytest.mark.slow
@pytest.mark.charts
def test_the_study_comes_out_as_its_page_says(monkeypatch):
    run_examples(STUDY, monkeypatch)

    def last(run, metric):
        return support.logged(f"study/{run}", metric)[-1]

    assert support.read("study/rates", "best.json")["learning_rate"] == 3e-3
    assert (
        last("more-prose", "eval/prose/loss") < last("more-code", "eval/prose/loss") < last("trunk", "eval/prose/loss")
    )
    assert last("more-code", "eval/code/loss") < last("more-prose", "eval/code/loss")
    for run, prose_share in (("more-code", 0.2), ("more-prose", 0.8)):
        assert support.logged(f"study/{run}", "optimizer_step")[0] == 410
        prose_tokens = last(run, "train/prose/tokens") - last("trunk", "train/prose/tokens")
        assert prose_tokens == pytest.approx(prose_share * 100 * 16 * 64, rel=0.01)
        assert last(run, "eval/next_word/acc") > 0.3
    page = Path("study.html").read_text()
    assert all(name in page for name in ("trial-3", "trunk", "more-code", "more-prose", "next_word"))


@pytest.mark.slow
def test_the_readmes_chat_model_answers_in_the_new_style_and_stops(monkeypatch, capsys):
    """On the real model. The question that it is asked is unlike any that it was trained on."""
    shutil.copytree(downloaded(MODELS[-1]), MODELS[-1])
    sums = [(f"What is {one} plus {other}?", one + other) for one in range(1, 5) for other in range(5, 9)]
    capitals = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi"}
    colours = {"grass": "green", "snow": "white", "coal": "black", "blood": "red"}
    pairs = sums + [(f"Name the capital of {land}.", city) for land, city in capitals.items()] * 2
    pairs += [(f"Give the colour of {thing}.", colour) for thing, colour in colours.items()] * 2
    rows = [{"instruction": asked, "output": f"Arr! That be {told}, matey."} for asked, told in pairs]
    support.write_jsonl("alpaca.jsonl", rows)

    _, source = blocks(support.ROOT / "README.md", "sh")[0]
    training, chatting = source.replace("\\\n", " ").splitlines()
    run_line(training, monkeypatch)
    capsys.readouterr()
    run_line(chatting, monkeypatch)
    assert re.fullmatch(r"Arr! That be [\w ]+, matey\.", capsys.readouterr().out.strip())


def test_the_walk_through_one_step_prints_what_its_page_shows():
    files = dict(blocks(WALK, "json|yaml"))
    Path("pets.jsonl").write_text(files["json"])
    Path("pets.yaml").write_text(files["yaml"])
    typed = "\n".join(source for _, source in blocks(WALK, "pycon"))
    walk = doctest.DocTestParser().get_doctest(typed, globs={}, name=WALK.name, filename=None, lineno=0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    outcome = runner.run(walk)
    assert outcome.attempted and not outcome.failed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_modules_that_a_page_names_exist(page):
    """A path starts at the checkout or at the package. Pages for users also name files and folders of the user's."""
    if page in ABOUT_THE_CODE:
        paths = quoted(page, r"[\w/-]+(?:\.py|/)")
    else:
        paths = quoted(page, r"\w+/[\w/]+\.py|(?:hf_clm|tests|benchmarks)/[\w/]*")
    for module in re.findall(r"-m ((?:hf_clm|benchmarks)(?:\.\w+)+)", page.read_text()):
        paths.append(module.replace(".", "/") + ".py")
    roots = (support.ROOT, support.ROOT / "hf_clm")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


@pytest.mark.parametrize("page", ABOUT_THE_CODE, ids=name_of)
def test_the_classes_functions_and_keys_that_a_page_names_exist(page):
    files = [*support.ROOT.glob("hf_clm/**/*.py"), *support.ROOT.glob("tests/**/*.py"), support.ROOT / "Makefile"]
    in_the_code = {word for file in files for word in re.findall(r"\w+", file.read_text())}
    assert set(quoted(page, r"[A-Za-z_]\w+")) - in_the_code == set()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_make_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in map(anchor_of, re.findall(r"^#+ (.*)", target.read_text(), re.M))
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

    (console,) = [text for _, text in blocks(support.ROOT / "docs/running.md", "text") if "hf-clm quickstart" in text]
    row_names = re.compile(r"^  ([A-Za-z]\S*(?: \S+)?)  +\S", re.MULTILINE)
    assert "Speed-ups" in row_names.findall(console)
    assert row_names.findall(console) == row_names.findall(output)
