"""Task scores in one process, against the real lm_eval on the exports."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, TrainerCallback

import hf_clm
from hf_clm.cli import main
from hf_clm.system.metric_names import public_names, tasks_in
from tests import support
from tests.evaluation import task_files
from tests.evaluation.task_files import by_lm_eval, logged_scores, task_scores, write, write_all
from tests.speed.test_pretrained import downloaded

slow = pytest.mark.slow
COUNTING_CODE = """
import pathlib, random

def count(name):
    with open("calls.txt", "a") as file:
        file.write(name + "\\n")

def process_docs(dataset):
    count("process_docs")
    return dataset

def doc_to_text(doc):
    count("doc_to_text")
    return doc["start"] + random.choice([" cat", " dog", " bird"])
"""


@slow
def test_every_kind_of_task_scores_as_lm_eval_does_on_each_export(text_settings, capfd):
    options = {"eval_tasks_num_fewshot": 2, "eval_tasks_limit": 5, "num_train_epochs": 2}
    hf_clm.train(text_settings, eval_tasks=[write_all()], disable_tqdm=True, **options)
    output, errors = capfd.readouterr()
    assert errors == "" and not Path("tasks/__pycache__").exists()
    assert "choice: 5 examples" in output and "step 9: choice: acc" in output and "eval/both/acc  " in output
    assert "exceed the model's context" not in output

    first, second = logged_scores("out")
    assert first == pytest.approx(by_lm_eval("out/epoch-1", num_fewshot=2, limit=5), rel=1e-4)
    assert second == pytest.approx(by_lm_eval("out", num_fewshot=2, limit=5), rel=1e-4)
    assert support.logged("out", "eval/both/examples") == [10, 10]
    assert support.read("out", "eval_results.json")["eval_choice/acc"] == second["eval/choice/acc"]
    assert "prose" in Path("out/README.md").read_text()


@slow
@pytest.mark.parametrize(
    "changes",
    [
        {"neftune_noise_alpha": 5},
        {"lora_r": 2, "lora_dropout": 0.3},
        {"lora_r": 2, "load_in_4bit": True},
        {"bf16": True},
        {"dtype": "bfloat16"},
        {"torch_compile_backend": "eager"},
    ],
    ids=lambda changes: "+".join(changes),
)
def test_the_run_is_the_same_with_tasks_and_its_scores_are_the_exports(changes, text_settings):
    write_all()
    write("writing", generation_kwargs={"until": ["."], "max_gen_toks": 6, "do_sample": True, "temperature": 1.0})
    draws = []

    class Drawing(TrainerCallback):
        def on_step_end(self, *_, **__):
            draws.append((random.random(), np.random.rand()))

    settings = {**text_settings, **changes, "max_steps": 2, "eval_steps": 1, "per_device_eval_batch_size": 1}
    settings |= {"config_overrides": "attention_dropout=0.2", "max_eval_samples": 2, "save_strategy": "no"}
    hf_clm.train(settings, eval_tasks=["tasks"], eval_tasks_limit=4, callbacks=[Drawing])
    hf_clm.train(settings, output_dir="without", callbacks=[Drawing])

    assert support.distance("out", "without") == 0 and draws[:2] == draws[2:]
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json"):
        assert Path("out", name).read_text() == Path("without", name).read_text()
    assert logged_scores("out")[-1] == pytest.approx(by_lm_eval("out", limit=4), rel=1e-4)


@slow
def test_a_mixture_of_experts_generates_though_it_trains_with_a_loss_for_balance(text_settings, tokenizer):
    support.tiny_model("mixtral", vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=0).save_pretrained("experts")
    tokenizer.save_pretrained("experts")
    settings = {**text_settings, "model_name_or_path": "experts", "router_aux_loss_coef": 0.01, "max_steps": 1}
    hf_clm.train(settings, eval_tasks=[write("writing")], sample_prompts=["the cat"], sample_max_new_tokens=3)
    assert logged_scores("out") == [by_lm_eval("out", ["writing"])]
    assert len(support.lines("out", "samples.jsonl")) == 1


@slow
def test_a_tasks_data_and_prompts_are_built_once(text_settings):
    more = "process_docs: !function counting.process_docs\ndoc_to_text: !function counting.doc_to_text\n"
    file = write("last_word", more=more)
    Path("tasks/counting.py").write_text(COUNTING_CODE)
    calls = []

    class Counting(TrainerCallback):
        def on_train_begin(self, *_, **__):
            calls.append(Path("calls.txt").read_text())

    hf_clm.train(text_settings, eval_tasks=[file], max_steps=3, eval_steps=1, callbacks=[Counting])
    assert "process_docs" in calls[0] and Path("calls.txt").read_text() == calls[0]
    assert logged_scores("out")[-1] == pytest.approx(by_lm_eval("out", ["last_word"]), rel=1e-4)


@slow
@pytest.mark.parametrize(
    "changes",
    [{}, {"eval_steps": 3, "validation_split_percentage": 0}, {"eval_steps": 3, "streaming": True}],
    ids=["after each epoch", "nothing held out", "streamed"],
)
def test_tasks_need_no_evaluation_data(changes, text_settings):
    settings = support.without(text_settings, "validation_file")
    hf_clm.train(settings, eval_tasks=[write("prose")], max_steps=9, **changes)
    assert len(logged_scores("out")) == (3 if changes else 1) and support.logged("out", "eval/loss") == []
    assert "eval_prose/bits_per_byte" in support.read("out", "all_results.json")


@slow
def test_tasks_do_not_change_what_is_held_out(text_settings):
    settings = {**support.without(text_settings, "validation_file"), "max_steps": 2, "eval_steps": 1}
    hf_clm.train(settings, eval_tasks=[write("prose")])
    hf_clm.train(settings, output_dir="without")
    assert support.distance("out", "without") == 0
    assert support.logged("out", "eval/loss") == support.logged("without", "eval/loss") != []


@slow
@pytest.mark.parametrize(
    ("kind", "spelling", "more", "choose"),
    [
        ("last_word", "eval/last_word/perplexity", {}, min),
        ("writing", "writing/checksum_first", {}, max),
        ("choice", "eval_choice_brier_score", {}, min),  # Trainer would go by the name, and take the highest.
        ("prose", "prose_bits_per_byte", {"greater_is_better": True}, max),
    ],
)
def test_a_task_chooses_the_best_model(kind, spelling, more, choose, text_settings):
    options = {"max_steps": 4, "eval_steps": 1, "learning_rate": 0.1, "load_best_model_at_end": True, **more}
    hf_clm.train(text_settings, eval_tasks=[write(kind)], metric_for_best_model=spelling, **options)
    (metric,) = [
        name for name in logged_scores("out")[0] if name.replace("/", "_").endswith(spelling.replace("/", "_"))
    ]
    scores = support.logged("out", metric)
    assert min(scores) < max(scores)
    assert support.distance("out", f"out/checkpoint-{scores.index(choose(scores)) + 1}") == 0
    assert support.read("out", "args.json")["greater_is_better"] is (choose is max)


@slow
def test_tasks_may_be_added_on_a_resume_and_keep_apart_from_sets(text_settings):
    held = text_settings["validation_file"]
    settings = {**text_settings, "validation_file": {"last": held, "other": held}, "num_train_epochs": 2}
    settings["metric_for_best_model"] = "eval/last/loss"
    hf_clm.train(settings)
    shutil.move("out/model.safetensors", "model.safetensors")
    shutil.rmtree("out/checkpoint-18")
    hf_clm.train(settings, eval_tasks=[write("last_word")])
    assert support.distance("out", ".") == 0
    assert len(support.logged("out", "eval/last/loss")) == 2
    assert len(support.logged("out", "eval/last_word/perplexity")) == 1


@slow
def test_a_task_that_is_chosen_on_a_resume_is_not_compared_with_the_loss(text_settings, capsys):
    settings = {**text_settings, "eval_steps": 1, "load_best_model_at_end": True, "lr_scheduler_type": "constant"}
    hf_clm.train(settings, max_steps=2)
    metric = "eval/prose/word_perplexity"  # It is far above any loss.
    trainer = hf_clm.train(settings, max_steps=4, eval_tasks=[write("prose")], metric_for_best_model=metric)
    assert "metric_for_best_model has changed" in capsys.readouterr().out
    assert trainer.state.best_metric == min(support.logged("out", metric))
    assert support.distance("out", "out/checkpoint-4") == 0


def test_a_tasks_names_are_not_taken_for_a_sets():
    logs = {"eval_arc_loss": 1, "eval_arc_rouge/1": 2, "eval_arc_easy/my_loss": 3, "eval_arc_easy/examples": 4}
    names = list(public_names(logs, step=1))[1:]
    assert names == ["eval/arc/loss", "eval/arc/rouge/1", "eval/arc_easy/my_loss", "eval/arc_easy/examples"]
    assert tasks_in(names) == ["arc_easy"]


@slow
def test_a_trainer_on_its_own_scores_tasks(text_base):
    args = hf_clm.ClmTrainingArguments("out", use_cpu=True, max_steps=2, eval_steps=1, eval_tasks=[write("prose")])
    rows = [{"input_ids": row} for row in support.id_rows(16)]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(text_base), AutoTokenizer.from_pretrained(text_base)
    trainer = hf_clm.ClmTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model("saved")
    assert len(logged_scores("out")) == 2
    scores = task_scores(public_names(trainer.evaluate(), step=2))
    assert scores == pytest.approx(by_lm_eval("saved", ["prose"]), rel=1e-4)
    assert not any("/" in name for name in trainer.evaluate(rows))


@slow
def test_a_subclass_may_have_tasks_of_its_own_and_hand_its_data_to_evaluate(text_settings):
    class MultiTask(hf_clm.ClmTrainer):
        def __init__(self, **options):
            super().__init__(**options)
            self.tasks = ["translation", "summary"]

        def evaluate(self, eval_dataset=None, **options):
            return super().evaluate(eval_dataset or self.eval_dataset, **options)

    hf_clm.train(text_settings, trainer_class=MultiTask, max_steps=1, eval_tasks=[write("prose")])
    assert len(logged_scores("out")) == 1


@slow
def test_the_model_of_model_init_is_the_one_that_is_scored(text_base):
    args = hf_clm.ClmTrainingArguments("out", use_cpu=True, max_steps=2, eval_steps=1, eval_tasks=[write("prose")])
    trainer = hf_clm.ClmTrainer(
        args=args,
        model_init=lambda: AutoModelForCausalLM.from_pretrained(text_base),
        train_dataset=[{"input_ids": row} for row in support.id_rows(16)],
        processing_class=AutoTokenizer.from_pretrained(text_base),
    )
    trainer.train()
    first, second = logged_scores("out")
    assert first != second


def trainer_for(file, model, tokenizer, **options):
    args = hf_clm.ClmTrainingArguments("out", use_cpu=True, do_eval=True, eval_tasks=[file], **options)
    return hf_clm.ClmTrainer(model, args, processing_class=tokenizer)


@slow
@pytest.mark.parametrize("kind", ["last_word", "prose"])
def test_a_batch_has_fewer_texts_where_its_logits_would_be_too_many(kind, text_base, tokenizer, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(text_base)
    trainer = trainer_for(write(kind), model, tokenizer)
    sizes = []
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: sizes.append(logits.numel()))
    scores = trainer.evaluate()
    limit = max(sizes) // 2
    monkeypatch.setattr("hf_clm.evaluation.tasks.responding._LOGITS_PER_BATCH", limit)
    sizes.clear()
    assert trainer.evaluate() == pytest.approx(scores, rel=1e-4)
    assert max(sizes) <= limit


@slow
def test_flash_attention_is_not_given_float32(text_base, tokenizer, monkeypatch):
    """It has no kernel for a CPU, so only its name is set, and for as long as the trainer is made."""
    model = AutoModelForCausalLM.from_pretrained(text_base)
    with monkeypatch.context() as patch:
        patch.setattr("hf_clm.system.internals.attention_of", lambda _config: "flash_attention_2")
        trainer = trainer_for(write("prose"), model, tokenizer, bf16=True, fast=False)
    types = set()
    query = model.model.layers[0].self_attn.q_proj
    query.register_forward_hook(lambda _module, _inputs, output: types.add(output.dtype))
    trainer.evaluate()
    assert types == {torch.bfloat16}


@slow
def test_a_model_with_a_static_cache_generates_without_compiling(text_base, tokenizer, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(text_base)
    model.generation_config.cache_implementation = "static"
    model.generation_config.compile_config = CompileConfig()
    model.generation_config.compile_config._compile_all_devices = True  # as on a GPU
    trainer = trainer_for(write("writing"), model, tokenizer)
    monkeypatch.setattr(model, "get_compiled_call", lambda *_: pytest.fail("it compiles"))
    assert "eval_writing/checksum_first" in trainer.evaluate()


@slow
def test_the_eval_command_scores_task_files_without_any_data(text_base, capsys):
    write_all()
    flags = ["--eval_tasks", "tasks/both.yaml", "tasks/writing.yaml", "--eval_tasks_num_fewshot", "1", "--json"]
    assert main(["eval", text_base, *flags, "--use_cpu"]) == 0
    scores = task_scores(json.loads(capsys.readouterr().out))
    assert scores == pytest.approx(by_lm_eval(text_base, ["both", "writing"], num_fewshot=1), rel=1e-4)


@slow
def test_running_short_of_memory_is_blamed_on_the_evaluations_batch(text_settings, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("hf_clm.evaluation.tasks.responding.BorrowedModel.__call__", fail)
    with pytest.raises(RuntimeError, match="Lower per_device_eval_batch_size"):
        hf_clm.train(text_settings, eval_tasks=[write("prose")], max_steps=1)


@slow
def test_a_pretrained_model_on_real_text():
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin", "Spain": "Madrid"}
    cities = list(capitals.values())
    rows = []
    for answer, (land, city) in enumerate(capitals.items()):
        start = f"The capital of {land} is"
        rows.append({"start": start, "word": city, "text": f"{start} {city}.", "choices": cities, "answer": answer})
    task_files.write_all(rows=rows, fewshot_split="test")
    write("writing", rows=rows[:2], fewshot_split="test", generation_kwargs={"until": ["."], "max_gen_toks": 3})
    settings = {"block_size": 16, "per_device_train_batch_size": 1, "max_steps": 2, "use_cpu": True}
    train_file = support.write_jsonl("facts.jsonl", [{"text": row["text"]} for row in rows])
    model = downloaded("HuggingFaceTB/SmolLM2-135M")
    settings |= {"train_file": train_file, "output_dir": "out", "save_strategy": "no", "export_epochs": False}
    hf_clm.train(settings, model=model, lora_r=2, learning_rate=1e-3, eval_tasks=["tasks"], eval_tasks_num_fewshot=1)
    scores = logged_scores("out")[-1]
    assert scores["eval/choice/acc"] >= 0.8
    assert scores == pytest.approx(by_lm_eval("out", num_fewshot=1, batch_size=8), rel=1e-3)
