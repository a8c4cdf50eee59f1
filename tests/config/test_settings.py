import dataclasses
import json
import re
from pathlib import Path

import pytest
from transformers import TrainingArguments

import hf_clm
from hf_clm import UserError
from hf_clm.config import old_names, reference
from hf_clm.config.registry import all_options
from hf_clm.config.settings import from_command_line
from tests import support
from tests.config.option_uses import used_options

NEEDED = ["--model_name_or_path", "m", "--train_file", "."]


def given(*flags, file=None, name="config.json", needed=NEEDED):
    if file is not None:
        Path(name).write_bytes(file if isinstance(file, bytes) else file.encode())
    return from_command_line([*[name] * (file is not None), *needed, *flags]).given


LEGACY = """\
# comment
size: 4
model_name: m
data_dir: .
run_name: ${model_name}-${size}
batch_size: ${size}
accumulate_grad_batches: 2
learning_rate: 6e-4
num_epochs: 2
max_steps: 100_000
logger: wandb
accelerator: gpu
devices: [0, 1]
"""


def test_a_legacy_file():
    found = given(file=LEGACY, name="a.yaml", needed=[])
    assert found == {
        "model_name_or_path": "m", "train_file": ".", "run_name": "m-4", "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 6e-4, "num_train_epochs": 2, "max_steps": 100_000, "report_to": ["wandb"],
        "max_steps_caps_epochs": True,
    }  # fmt: skip
    settings = from_command_line(["a.yaml", "--per_device_train_batch_size", "1", "--num_train_epochs=3"])
    assert [
        settings.given[key] for key in ("per_device_train_batch_size", "num_train_epochs", "max_steps_caps_epochs")
    ] == [1, 3, True]
    assert len(settings.notices) == 1 and "the launcher decides" in settings.notices[0]


@pytest.mark.parametrize(
    "flags", [["--bf16"], ["--bf16", "true"], ["--bf16=True"], ["--bf16", "--seed", "42"], ["--bf16", "1"]]
)
def test_switches(flags):
    assert given(*flags)["bf16"] is True


def test_every_way_to_name_the_file():
    Path("args.json").write_text('{"seed": 1}')
    Path("other.json").write_text('{"seed": 2}')
    ways = (
        ["--args.json"],
        ["--args.json", "other.json"],
        ["--args.json=other.json"],
        ["--do_train", "other.json"],
        ["--args.json", "--seed", "3"],
    )
    assert [given(*flags)["seed"] for flags in ways] == [1, 2, 2, 2, 3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_files_as_people_save_them(encoding):
    text = '{\r\n// why\r\n"learning_rate": "1e-4", /* so */ "bf16": "true",\r\n'
    text += '"run_name": "a//b, ]",\r\n"max_tokens": 2e9,\r\n}'
    found = given(file=text.encode(encoding))
    assert [found[key] for key in ("learning_rate", "bf16", "run_name", "max_tokens")] == [
        1e-4,
        True,
        "a//b, ]",
        2 * 10**9,
    ]


def test_transformers_4_names():
    old = {
        "evaluation_strategy": "steps",
        "warmup_ratio": 0.1,
        "no_cuda": True,
        "gradient_checkpointing": True,
        "torch_dtype": "auto",
        "logging_dir": "x",
        "optim": "adamw_hf",
    }
    found = given(file=json.dumps(old))
    assert support.without(found, "model_name_or_path", "train_file") == {
        "eval_strategy": "steps", "warmup_steps": 0.1, "use_cpu": True, "activation_checkpointing": True,
        "dtype": "auto", "optim": "adamw_torch",
    }  # fmt: skip
    assert len(from_command_line(["config.json", *NEEDED]).notices) == len(old)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{\n"seed": 1,\n"seed": 2}', r"a\.json.*seed"),
        ("a.yaml", "seed: 1\nseed: 2", r"a\.yaml.*seed"),
        ("a.json", '{\n"seed": 1\n"bf16": true}', r"a\.json, line 3"),
        ("a.yaml", "batch_size: 2\nper_device_train_batch_size: 4", "one setting, given as 2 and 4"),
        ("a.yaml", "run_name: ${nowhere}", "nowhere"),
        ("a.yaml", "seed: !!python/object/apply:os.getpid []", r"a\.yaml"),
        ("a.json", '{"auto_find_batch_size": true}', "not supported"),
        ("a.json", '{"optim": "grokadamw"}', "pip install grokadamw"),
        (
            "a.json",
            '{"max_grad_norm": 2, "deepspeed": {"gradient_clipping": 1}}',
            "gradient_clipping to 1.*max_grad_norm is 2",
        ),
        (
            "a.json",
            '{"spike_guard": "skip", "deepspeed": {"zero_optimization": {"stage": 2}}}',
            "cannot work under DeepSpeed",
        ),
        ("a.json", '{"streaming": true}', "max_steps or max_tokens"),
        ("a.json", '{"hub_token": ["hf_secret"]}', r"hub_token must be text\.$"),
    ],
)
def test_refusals(name, text, message):
    with pytest.raises(UserError, match=message):
        given(file=text, name=name)


def test_a_missing_deepspeed_gives_the_install_command(monkeypatch):
    import importlib.util

    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: None if name == "deepspeed" else find(name, *more)
    )
    with pytest.raises(UserError, match="DS_BUILD_OPS=0 pip install deepspeed"):
        given("--deepspeed", '{"zero_optimization": {"stage": 2}}')


def test_no_option_is_dead():
    """Each option that we add is used somewhere other than where it is declared, checked, shown or recorded."""
    files = list(Path(hf_clm.__file__).parent.rglob("*.py"))
    only_check_or_describe = {"rules.py", "identity.py", "plan.py"}
    assert only_check_or_describe <= {file.name for file in files}
    used = set()
    for file in files:
        if file.name not in only_check_or_describe:
            used |= used_options(file.read_text())
    ours = all_options().keys() - {field.name for field in dataclasses.fields(TrainingArguments)}
    assert len(ours) > 50
    assert ours - used == set()


@pytest.mark.parametrize(
    ("source", "is_used"),
    [
        ("shuffle(rows, job.options.buffer)", True),
        ("if recipe.buffer: shuffle(rows)", True),
        ("if len(rows) > args.buffer: raise Full()", True),
        ("class Recipe:\n def shuffles(self): return self.buffer > 1", True),
        ("# args.buffer", False),
        ("args.buffer = 1", False),
        ("print(f'{args.buffer} rows')", False),
        ("Recipe(buffer=args.buffer)", False),
        ("if args.buffer < 0: raise UserError()", False),
        ("class Stream:\n def read(self): return self.buffer", False),
        ("class DataArguments:\n def settle(self): self.buffer = max(self.buffer, 1)", False),
        ("if args.buffer is None: args.buffer = 1", False),
    ],
)
def test_a_planted_dead_option_is_found(source, is_used):
    assert ("buffer" in used_options(source)) == is_used


def test_each_field_that_our_order_or_loss_bypasses_is_read_refused_or_noted():
    from transformers import Trainer

    replaced = (
        "get_train_dataloader",
        "_get_dataloader",
        "_get_train_sampler",
        "get_batch_samples",
        "_get_num_items_in_batch",
        "compute_loss",
        "evaluate",
        "evaluation_loop",
        "_save_checkpoint",
    )
    import inspect

    theirs = set(re.findall(r"\bargs\.(\w+)", "".join(inspect.getsource(getattr(Trainer, name)) for name in replaced)))
    theirs.remove("debug")  # there it only prints a TPU's metrics
    source = "".join(path.read_text() for path in Path(hf_clm.__file__).parent.rglob("*.py"))
    assert [
        name
        for name in theirs & all_options().keys()
        if name not in old_names.REPLACED and not re.search(rf"\b{name}\b", source)
    ] == []


def test_the_options_page_is_current():
    assert (support.ROOT / "docs/options.md").read_text() == reference.options_page() + "\n", "run `make docs`"


@pytest.mark.parametrize("file", sorted((support.ROOT / "run_configs").glob("*.*")), ids=lambda path: path.name)
def test_each_shipped_config_loads(file):
    data = ["--train_file", ".", "--validation_file", "."] * ("quickstart" not in file.name)
    assert from_command_line([str(file), *data]).training_arguments().do_train


@pytest.mark.slow
def test_the_shipped_config_for_answers_trains_adapters_on_them(text_base):
    rows = [{"instruction": text[:20], "output": text[:30]} for text in support.texts(40)]
    support.write_jsonl("data/chats.jsonl", rows)
    stand_in = {"model_name_or_path": text_base, "chat_template": "chatml", "block_size": 64, "max_steps": 1}
    hf_clm.train(support.ROOT / "run_configs/smollm2-answers-lora.yaml", **stand_in)
    folder = Path("runs/smollm2-answers-lora")
    assert support.read(folder, "ledger.json")["train"]["sources"][0]["trained_on"] == "the answers"
    assert support.read(folder, "adapter/adapter_config.json")["r"] == 16


@pytest.mark.parametrize("file", sorted((support.ROOT / "run_configs/deepspeed").glob("*")), ids=lambda path: path.name)
def test_each_shipped_deepspeed_file_loads(file):
    assert given("--deepspeed", str(file))["deepspeed"] == str(file)


def test_the_packaged_quickstart_is_the_shipped_one():
    assert (
        Path(hf_clm.__file__).with_name("quickstart.json").read_text()
        == (support.ROOT / "run_configs/quickstart.json").read_text()
    )
