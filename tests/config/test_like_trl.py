"""One command line, run by TRL's own script and under `recipe: trl`, gives the same losses."""

import json
import random
from importlib import resources
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

import hf_clm
from hf_clm import cli
from tests import support

pytestmark = pytest.mark.slow

TOLERANCE = 1e-5  # float32 sums in another order
SHARED = {
    "dataset_name": "data", "use_cpu": True, "bf16": False, "learning_rate": 3e-3, "adam_epsilon": 1e-6,
    "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2, "logging_steps": 1,
    "eval_strategy": "steps", "eval_steps": 3, "disable_tqdm": True,
}  # fmt: skip
LORA = {"use_peft": True, "lora_dropout": 0}  # Dropout draws other numbers where a batch has another shape.


def save_chat_model(folder, kind, **changes):
    """Its template is Qwen's, which marks no turns. TRL knows it, and swaps in a marked one."""
    support.tiny_tokenizer().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = (resources.files("trl") / "chat_templates/qwen2_5.jinja").read_text()
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    support.tiny_model(kind, eos_token_id=tokenizer.eos_token_id, **sizes, **changes).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat-model"), "llama")


def sentence(draw):
    return " ".join(draw.choices(support.WORDS, k=draw.randint(1, 14)))


def turns(draw, *roles):
    return [{"role": role, "content": sentence(draw)} for role in roles]


SHAPES = {
    "text": lambda draw: {"text": sentence(draw) + draw.choice([".", ".", "<|im_end|>"])},
    "body": lambda draw: {"body": sentence(draw), "text": "not this"},
    "ids": lambda draw: {"input_ids": [draw.randrange(300) for _ in range(draw.randint(3, 30))]},
    "completion": lambda draw: {"prompt": sentence(draw), "completion": draw.choice(["", " "]) + sentence(draw)},
    "turns": lambda draw: {
        "prompt": turns(draw, "system", "user", "assistant", "user"),
        "completion": turns(draw, "assistant"),
    },
    "messages": lambda draw: {"messages": turns(draw, "system", *["user", "assistant"] * draw.randint(1, 2))},
}


def write_data(shape, folder="data"):
    draw = random.Random(folder)
    for split, count in (("train", 14), ("validation", 3), ("test", 4)):
        support.write_jsonl(f"{folder}/{split}.jsonl", [SHAPES[shape](draw) for _ in range(count)])


def write_config(keys):
    Path("sft.yaml").write_text(yaml.safe_dump(keys))
    return ["--config", "sft.yaml"]


def run_trl(words):
    """Returns its logs."""
    from trl.scripts import sft

    sft.main(*sft.make_parser().parse_args_and_config([*words, "--output_dir", "theirs"]))
    [checkpoint] = Path("theirs").glob("checkpoint-*")
    return support.read(checkpoint, "trainer_state.json")["log_history"]


def assert_same_steps(keys):
    words = write_config(keys)
    theirs = run_trl(words)
    assert cli.main(["train", *words, "--output_dir", "ours", "--recipe", "trl"]) == 0
    for their_name, our_name in (("loss", "train/loss"), ("grad_norm", "train/grad_norm")):
        expected = [entry[their_name] for entry in theirs if their_name in entry]
        assert len(expected) > 1
        assert support.logged("ours", our_name) == pytest.approx(expected, rel=TOLERANCE)
    return theirs


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ("text", {}),
        ("text", {"max_length": 8, "data_seed": 3}),
        ("body", {"dataset_text_field": "body", "max_length": None}),
        ("ids", {"max_length": 16}),
        ("completion", {}),
        ("completion", {"completion_only_loss": False, "eos_token": "<|endoftext|>"}),
        ("completion", {"max_length": 12}),
        ("turns", {}),
        ("turns", {"completion_only_loss": False, "assistant_only_loss": True}),
        ("messages", {}),
        ("messages", {"assistant_only_loss": True}),
        ("messages", {"assistant_only_loss": True, "max_length": 64}),
        ("messages", {"assistant_only_loss": True, "packing": True, "max_length": 256}),
        ("text", {"packing": True, "max_length": 16, "eval_packing": False}),
        ("text", {"packing": True, "max_length": 16, "packing_strategy": "bfd_split"}),
        ("text", {"packing": True, "max_length": 16, "packing_strategy": "wrapped"}),
        ("text", {"dataset_streaming": True, "max_steps": 3}),
        ("messages", LORA | {"assistant_only_loss": True}),
        ("turns", LORA | {"lora_r": 4, "lora_target_modules": r".*\.mlp\.(up|down)_proj", "use_rslora": True}),
    ],
    ids=str,
)
def test_each_step_has_trls_loss(shape, keys, chat_model):
    write_data(shape)
    # TRL's evaluation loss is a mean of its batches' means, which is ours only where there is one batch.
    theirs = assert_same_steps({**SHARED, "model_name_or_path": chat_model, "per_device_eval_batch_size": 64, **keys})
    first_evaluation = next(entry["eval_loss"] for entry in theirs if "eval_loss" in entry)
    assert support.logged("ours", "eval/loss")[0] == pytest.approx(first_evaluation, rel=TOLERANCE)


def test_a_list_of_data_sets(chat_model):
    write_data("text", "one")
    write_data("body", "other")
    entries = [
        {"path": "one", "split": "train[2:]", "fraction": 3},
        {"path": "json", "data_files": "other/train.jsonl", "columns": ["text"], "fraction": 1},
    ]
    keys = {"model_name_or_path": chat_model, "datasets": entries, "eval_strategy": "no"}
    assert_same_steps(support.without(SHARED, "dataset_name") | keys)


def test_the_experts_balance_counts_as_in_trl(tmp_path):
    model = save_chat_model(tmp_path / "experts", "mixtral", num_local_experts=4, router_aux_loss_coef=0.1)
    write_data("text")
    assert_same_steps(SHARED | {"model_name_or_path": model, "gradient_accumulation_steps": 1, "eval_strategy": "no"})
    assert not support.read("ours", "config.json")["output_router_logits"]


def test_test_split_size_holds_rows_out(chat_model):
    write_data("text")
    keys = {"model_name_or_path": chat_model, "datasets": [{"path": "data"}], "test_split_size": 4, "max_steps": 1}
    hf_clm.train(support.without(SHARED, "dataset_name"), **keys, recipe="trl")
    ledger = support.read("trainer_output", "ledger.json")
    assert (ledger["train"]["documents"], ledger["eval"]["documents"]) == (10, 4)


def test_another_models_template_comes_with_its_tokens(text_base, chat_model):
    write_data("messages")
    keys = {"model_name_or_path": text_base, "chat_template_path": chat_model, "pad_token": "<|im_start|>"}
    hf_clm.train(SHARED, **keys, recipe="trl", max_steps=1)
    exported, source = AutoTokenizer.from_pretrained("trainer_output"), AutoTokenizer.from_pretrained(chat_model)
    chat = turns(random.Random(0), "user", "assistant")
    assert exported.apply_chat_template(chat)["input_ids"] == source.apply_chat_template(chat)["input_ids"]
    assert (exported.eos_token, exported.pad_token) == ("<|im_end|>", "<|im_start|>")


def test_saved_arguments_train(chat_model):
    from trl import SFTConfig

    write_data("messages")
    Path("saved.json").write_text(SFTConfig("out", use_cpu=True, max_steps=2).to_json_string())
    for recipe in ("trl", "onecycle"):
        flags = ["--model_name_or_path", chat_model, "--dataset_name", "data", "--output_dir", recipe]
        assert cli.main(["train", "saved.json", *flags, "--recipe", recipe]) == 0
        assert support.read(f"{recipe}/checkpoint-2", "trainer_state.json")["global_step"] == 2


def test_a_run_resumes_from_its_args_json_and_is_scored_as_it_was_read(chat_model, capsys):
    write_data("messages")
    keys = {**SHARED, **LORA, "model_name_or_path": chat_model, "recipe": "trl", "packing": True, "max_length": 100}
    hf_clm.train(keys, output_dir="whole", save_steps=2)
    resumed = ["whole/args.json", "--output_dir", "resumed", "--resume_from_checkpoint", "whole/checkpoint-2"]
    assert cli.main(["train", *resumed]) == 0
    assert support.distance("whole", "resumed") == 0
    with pytest.raises(hf_clm.UserError, match="recipe"):
        hf_clm.train(keys, output_dir="whole", recipe="trainer")

    capsys.readouterr()
    assert cli.main(["eval", "whole", "--json", "--bf16", "false"]) == 0
    scored = json.loads(capsys.readouterr().out)["eval/loss"]
    assert scored == pytest.approx(support.logged("whole", "eval/loss")[-1], rel=TOLERANCE)


def test_two_processes_resume_a_list_of_data_sets_to_the_weights_of_one(chat_model):
    write_data("messages")
    keys = support.without(SHARED, "dataset_name", "gradient_accumulation_steps") | {
        "model_name_or_path": chat_model, "recipe": "trl", "global_batch_size": 4, "save_steps": 2,
        "datasets": [{"path": "data"}, {"path": "data", "split": "test"}], "test_split_size": 0.25,
    }  # fmt: skip
    hf_clm.train(keys, output_dir="one")
    support.forked(keys | {"output_dir": "two", "resume_from_checkpoint": "one/checkpoint-2"}, processes=2)
    assert support.logged("two", "eval/loss")[-1] == pytest.approx(
        support.logged("one", "eval/loss")[-1], rel=TOLERANCE
    )
    assert support.distance("one", "two") < TOLERANCE


def test_the_plan_names_the_differences_that_apply(chat_model, capsys):
    write_data("text")
    keys = {"model_name_or_path": chat_model, "dataset_name": "data", "use_cpu": True, "use_peft": True, "lora_r": 4}
    words = write_config(keys | {"lora_dropout": 0.1, "per_device_train_batch_size": 1, "max_length": 32})
    assert cli.main(["check", *words]) == 0
    plan = capsys.readouterr().out
    for text in ("5e-05, not 2e-05", "lora_alpha 8, not 32", "text rows are packed", "recipe: trl removes"):
        assert text in plan
    assert "not 0.05" not in plan
    assert "Unlike Trainer" not in plan

    assert cli.main(["check", *words, "--recipe", "trl", "--max_length", "4096"]) == 0
    given, _, plan = capsys.readouterr().out.partition("\nPlan\n")
    assert "lora_alpha" not in given
    assert "too_long" not in given
    assert "context of 1,024, not at max_length 4,096" in plan
    assert "removes" not in plan
