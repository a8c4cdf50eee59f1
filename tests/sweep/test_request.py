"""From a sweep's file and flags to its trials' settings, with nothing trained."""

import json
import sys
from pathlib import Path

import pytest
import yaml

import hf_clm
from hf_clm.cli import main
from hf_clm.config.settings import from_command_line
from hf_clm.config.sweep_options import SweepOptions
from hf_clm.errors import UserError
from hf_clm.sweep import placement, request
from hf_clm.sweep.space import Range
from hf_clm.system import device
from tests import support

BASE = "model_name_or_path: base\ntrain_file: a.jsonl\noutput_dir: out\n"
MIXTURE = "train_file: [{path: a.jsonl, weight: 1}, {path: b.jsonl, weight: 1, name: my-code}]\n"


def read(text, *flags, base=BASE):
    Path("a.jsonl").touch()
    Path("b.jsonl").touch()
    Path("s.yaml").write_text(base + text)
    return request.read(["s.yaml", *flags])


def of_each_trial(sweep, key):
    return [sweep.settings_of(swept).get(key) for swept in sweep.foreseen]


def test_a_grid_has_every_combination_in_its_options_types():
    sweep = read("sweep:\n  learning_rate: [3e-4, '1e-3']\n  save_strategy: [no, epoch]\n  max_tokens: [2e3]\n")
    assert [tuple(swept.values()) for swept in sweep.foreseen] == [
        (0.0003, "no", 2000),
        (0.0003, "epoch", 2000),
        (0.001, "no", 2000),
        (0.001, "epoch", 2000),
    ]
    assert sweep.is_grid and not sweep.prunes


@pytest.mark.parametrize(
    "flags",
    [
        ["--sweep.learning_rate", "1e-4", "3e-4"],
        ["--sweep.learning_rate=[1e-4,3e-4]"],
        ["--sweep", '{"learning_rate": [1e-4, 3e-4]}'],
    ],
)
def test_flags_can_sweep_and_beat_the_files_values(flags):
    assert of_each_trial(read("sweep: {learning_rate: [1]}", *flags), "learning_rate") == [1e-4, 3e-4]


def test_a_flags_words_stay_text_where_the_option_takes_text():
    sweep = read("", "--sweep.model_revision", "1.10", "1.20", "--sweep.config_overrides.n_layer", "2")
    assert sweep.foreseen == [{"model_revision": each, "config_overrides.n_layer": 2} for each in ("1.10", "1.20")]


def test_a_swept_key_beats_the_files_under_any_of_its_names():
    sweep = read("per_device_train_batch_size: 9\nmax_steps: 5\nsweep: {batch_size: [2, 4], max_tokens: [100]}")
    assert [dimension.key for dimension in sweep.space] == ["per_device_train_batch_size", "max_tokens"]
    assert of_each_trial(sweep, "per_device_train_batch_size") == [2, 4]
    assert of_each_trial(sweep, "max_steps") == [-1, -1]
    assert of_each_trial(read("sweep: {warmup_ratio: [0, 0.1]}"), "warmup_steps") == [None, 0.1]
    assert of_each_trial(read("sweep: {num_epochs: [1, 2]}"), "max_steps_caps_epochs") == [True, True]


@pytest.mark.parametrize("swept", ["config_overrides.n_layer: [2, 4]", "config_overrides: {n_layer: [2, 4]}"])
@pytest.mark.parametrize("shared", ["{n_embd: 8, n_layer: 1}", "n_embd=8,n_layer=1"])
def test_one_entry_of_a_mapping_is_swept_and_the_others_stay(shared, swept):
    sweep = read(f"config_overrides: {shared}\nsweep:\n  {swept}\n")
    assert of_each_trial(sweep, "config_overrides") == [{"n_embd": 8, "n_layer": 2}, {"n_embd": 8, "n_layer": 4}]


@pytest.mark.parametrize(("source", "weights"), [("my-code", [1, 3]), ("1", [1, 3]), ("a.jsonl", [3, 1])])
def test_a_mixtures_weight_is_swept_by_its_sources_name_path_or_place(source, weights):
    sweep = read(f"{MIXTURE}sweep:\n  train_file.{source}.weight: [3]", base="model_name_or_path: base\n")
    (mixture,) = of_each_trial(sweep, "train_file")
    assert [entry["weight"] for entry in mixture] == weights


def test_values_may_be_lists_and_whole_mixtures():
    mixtures = [[{"path": "a.jsonl", "weight": 1}, {"path": "b.jsonl", "weight": 3}], "b.jsonl"]
    sweep = read(yaml.dump({"sweep": {"train_file": mixtures}}))
    assert of_each_trial(sweep, "train_file") == mixtures
    sweep = read("lora_r: 2\nsweep: {lora_target_modules: [[q_proj], [q_proj, v_proj], null]}")
    assert of_each_trial(sweep, "lora_target_modules") == [["q_proj"], ["q_proj", "v_proj"], None]


def test_the_file_can_refer_to_a_swept_key_an_entry_or_a_variable():
    assert of_each_trial(read("lora_alpha: ${lora_r}\nsweep: {lora_r: [2, 4]}"), "lora_alpha") == [2, 4]
    sweep = read("config_overrides: {a: 1, b: '${.a}'}\nsweep: {config_overrides.a: [2]}")
    assert of_each_trial(sweep, "config_overrides") == [{"a": 2, "b": 2}]
    sweep = read(
        "seed: ${pair.seed}\nmax_steps: ${pair.steps}\nsweep: {pair: [{seed: 1, steps: 2}, {seed: 3, steps: 4}]}"
    )
    assert (of_each_trial(sweep, "seed"), of_each_trial(sweep, "max_steps")) == ([1, 3], [2, 4])


def test_an_edit_of_the_file_does_not_reach_a_sweep_that_has_read_it():
    sweep = read("max_steps: 5\nsweep: {seed: [1]}")
    Path("s.yaml").write_text(BASE + "max_steps: 6\n")
    assert sweep.settings_of({"seed": 2}).get("max_steps") == 5


@pytest.mark.parametrize(
    ("swept", "span"),
    [
        ("learning_rate: {min: 1e-5, max: 1e-3, log: true}", Range(1e-5, 1e-3, log=True)),
        ("max_grad_norm: {min: 1, max: 5}", Range(1.0, 5.0)),
        ("lora_r: {min: 4, max: 64, log: yes}", Range(4, 64, is_integer=True, log=True)),
        ("block_size: {min: 16, max: 64, step: 16}", Range(16, 64, is_integer=True, step=16)),
        ("warmup_steps: {min: 0, max: 100}", Range(0, 100, is_integer=True)),
        ("warmup_ratio: {min: 0, max: 0.1}", Range(0.0, 0.1)),
        ("config_overrides.n_layer: {min: 1, max: '4'}", Range(1, 4, is_integer=True)),
        ("config_overrides.dropout: {min: 0, max: 1}", Range(0.0, 1.0)),
    ],
)
def test_a_range_is_of_whole_numbers_where_its_key_takes_those(swept, span):
    sweep = read(f"sweep:\n  {swept}\n")
    assert sweep.space[0].span == span
    assert not sweep.is_grid and sweep.prunes and sweep.trial_count == 20


@pytest.mark.parametrize("words", ["min=1e-5,max=1e-3,log=true", "min=1e-5 max=1e-3 log=true"])
def test_a_range_as_a_flag(words):
    sweep = read("", "--sweep.learning-rate", *words.split(), "--sweep_trials", "3", "--no_sweep_pruning")
    assert (sweep.space[0].span, sweep.trial_count, sweep.prunes) == (Range(1e-5, 1e-3, log=True), 3, False)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("seed: 1", "s.yaml has nothing to sweep"),
        ("sweep: [1, 2]", r"s.yaml, line 4: sweep must be a mapping"),
        ("seed: 1\nsweep:\n  seed: [1, -1]", r"s.yaml, line 6: seed must be at least 0, not -1"),
        ("sweep:\n  lerning_rate: [1]", r"line 5: unknown key 'lerning_rate'. Did you mean 'learning_rate'"),
        ("sweep: {seed: [1]}\nsweep_trial: 3", r"line 5: unknown key 'sweep_trial'. Did you mean 'sweep_trials'"),
        ("sweep: {seed: [1]}\nsweep_trials: 0", r"line 5: sweep_trials must be at least 1"),
        ("sweep: {seed: 1}", "sweep's seed is one value. Give a list"),
        ("sweep: {seed: []}", "sweep's seed has no values"),
        ("sweep: {learning_rate: [1e-3, 0.001]}", "has 0.001 twice"),
        ("sweep: {batch_size: [1], per_device_train_batch_size: [2]}", "are one setting"),
        ("sweep: {output_dir: [a, b]}", "output_dir cannot be swept"),
        ("sweep: {token: [hf_secret]}", "token cannot be swept"),
        ("sweep: {sweep_trials: [1, 2]}", "sweep_trials cannot be swept"),
        ("sweep: {devices: [1, 2]}", "devices has no effect.* Take it out of sweep"),
        ("sweep: {seed: {values: [1, 2]}}", "unknown key 'values'.* Give a list such as"),
        ("sweep: {seed: {min: 1}}", "needs both min and max"),
        ("sweep: {seed: {min: 3, max: 1}}", "min must be below max"),
        ("sweep: {seed: {min: 1, max: 2.5}}", "seed must be a whole number"),
        ("sweep: {seed: {min: 1, max: 4, step: 2}}", "steps of 2 do not lead from 1 to 4"),
        ("sweep: {seed: {min: 1, max: 4, step: 0}}", "steps of 0 do not lead"),
        ("sweep: {seed: {min: 1, max: 4, step: 1, log: true}}", "has both log and step"),
        ("sweep: {learning_rate: {min: 0, max: 1, log: true}}", "with log, min must be above 0"),
        ("sweep: {learning_rate: {min: low, max: 1}}", "min must be a number"),
        ("sweep: {lora_dropout: {min: 0, max: 1}}", "lora_dropout must be below 1"),
        ("sweep: {bf16: {min: 0, max: 1}}", "takes no number"),
        ("sweep: {seed.first: [1]}", "seed.first names an entry, but seed takes a whole number"),
        ("sweep: {train_file.code.weight: [1]}", "names no entry of train_file. It has a.jsonl"),
        ("sweep: {train_file: [a.jsonl, c.jsonl]}", r"^with train_file c.jsonl: train_file: no such file"),
        ("sweep: {bf16: [true, false], fp16: [false, true]}", r"^with bf16 true, fp16 true: bf16 and fp16 are both"),
        ("run_name: r${seed}\nsweep: {seed: [1, 2]}", "cannot refer to a swept key"),
        ("push_to_hub: true\nsweep: {seed: [1, 2]}", "^push_to_hub would upload every trial"),
        ("resume_from_checkpoint: false\nsweep: {seed: [1]}", "would keep a stopped sweep from going on"),
        ("do_eval: true\nsweep: {seed: [1]}", "only evaluate"),
        (f"sweep: {{seed: {list(range(40))}, data_seed: {list(range(40))}}}", "the grid has 1,600 trials"),
    ],
)
def test_a_mistake_gets_one_error_that_names_it(text, error):
    with pytest.raises(UserError, match=error):
        read(text)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--sweep.learning_rate 1e-4,1e-2", "with spaces between them: 1e-4 1e-2"),
        ("--sweep.learning_rate min=1e-5,max", "sweep's learning_rate: max must be a number"),
        ("--sweep learning_rate=1e-4", "must be a mapping.* pass `--sweep.learning_rate 1e-4 3e-4`"),
    ],
)
def test_a_mistake_in_a_flag_gets_the_right_form(flags, error):
    with pytest.raises(UserError, match=error):
        read("", *flags.split())


def test_swept_values_may_be_json_files():
    for stage in (2, 3):
        Path(f"zero{stage}.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    sweep = read("", "--sweep.deepspeed", "zero2.json", "zero3.json")
    assert sweep.foreseen == [{"deepspeed": "zero2.json"}, {"deepspeed": "zero3.json"}]
    assert request.read(["--sweep.seed", "1", "2", "s.yaml"]).foreseen == [{"seed": 1}, {"seed": 2}]


def test_a_key_cannot_be_both_swept_and_a_flag():
    with pytest.raises(UserError, match="batch_size is both swept and given as a flag"):
        read("sweep: {batch_size: [1, 2]}", "--per_device_train_batch_size", "4")


def test_only_a_range_and_pruning_need_optuna(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert read("sweep: {seed: [1, 2]}").is_grid
    for text in ("sweep: {seed: {min: 1, max: 9}}", "sweep: {seed: [1, 2]}\nsweep_pruning: true"):
        with pytest.raises(UserError, match=r"needs the optuna package.* 'hf-clm\[sweep\]'"):
            read(text)


@pytest.mark.parametrize("command", ["train", "check", "prepare", "inspect"])
def test_a_command_for_one_run_refuses_a_sweep_and_says_nothing_else(command, capsys):
    Path("s.yaml").write_text("max_steps: ${steps}\nsweep:\n  model_name_or_path: [a, b]\n  steps: [1, 2]\n")
    assert main([command, "s.yaml"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "s.yaml, line 2: sweep belongs to a sweep" in line and "`hf-clm sweep`" in line


def test_a_runs_file_may_have_a_variable_named_sweep_and_keys_for_one_entry():
    Path("a.jsonl").touch()
    mixture = "train_file: [{path: a.jsonl, name: my-code, weight: 1}]\n"
    Path("s.yaml").write_text(mixture + "model_type: gpt2\nsweep: a\nrun_name: ${sweep}-1\nconfig_overrides.n_head: 2")
    given = from_command_line(["s.yaml", "--config-overrides.n_layer", "3", "--train_file.my-code.weight=2"]).given
    assert (given["run_name"], given["config_overrides"]) == ("a-1", {"n_head": 2, "n_layer": 3})
    assert given["train_file"] == [{"path": "a.jsonl", "name": "my-code", "weight": 2}]


@pytest.mark.parametrize(
    ("text", "flags", "key", "value"),
    [
        ("sweep: {name: a}\nrun_name: ${sweep.name}", [], "run_name", "a"),
        ("seed: 3\nrun_name: a${oc.select:seed}\nproject: ${run_name}", [], "project", "a3"),
        ("sample_prompts: \"['a', 'b']\"", [], "sample_prompts", ["['a', 'b']"]),
        ("", ["--add_tokens", "['x']"], "add_tokens", ["['x']"]),
        ("", ["--columns", "{'text': 1}"], "columns", {"text": "1"}),
        ("validation_file: a.jsonl", ["--validation_file.b", "b.jsonl"], "validation_file", {"b": "b.jsonl"}),
        ("", ["--validation_file.all", "a.jsonl", "b.jsonl"], "validation_file", {"all": ["a.jsonl", "b.jsonl"]}),
    ],
)
def test_a_runs_settings_mean_what_they_did_before_there_were_sweeps(text, flags, key, value):
    Path("a.jsonl").touch()
    Path("b.jsonl").touch()
    Path("s.yaml").write_text(BASE + text)
    assert from_command_line(["s.yaml", *flags]).given[key] == value


def test_a_key_for_steps_is_not_taken_for_a_misspelled_sweep():
    with pytest.raises(UserError, match="unknown key --step") as error:
        from_command_line(["--step", "2"])
    assert "sweep" not in str(error.value)


def test_python_and_flags_refuse_a_sweep_too(capsys):
    with pytest.raises(UserError, match="hf-clm sweep"):
        hf_clm.train({"sweep": {"seed": [1]}})
    assert main(["train", "--sweep.seed", "1"]) == 2
    assert "hf-clm sweep" in capsys.readouterr().err


def test_a_json_file_and_the_default_folder():
    Path("a.jsonl").touch()
    shared = {"model_name_or_path": "base", "train_file": "a.jsonl", "sweep": {"seed": [1, 2]}}
    Path("rates.json").write_text(json.dumps(shared))
    assert request.read(["rates.json"]).folder == Path("runs/rates")
    sweep = request.read(["rates.json", "--run_name", "mine", "--recipe", "trainer"])
    assert sweep.settings_of_trial("trial-1", {"seed": 1}).get("output_dir") == "runs/mine/trial-1"


def test_the_help_lists_a_sweeps_keys(capsys):
    with pytest.raises(SystemExit):
        main(["sweep", "--help"])
    assert "--sweep_trials" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("variable", "count", "options", "slots"),
    [
        (None, 2, {}, ["0", "1"]),
        ("5, 3", 2, {}, ["5", "3"]),
        ("GPU-a,GPU-b,-1,GPU-c", 2, {}, ["GPU-a", "GPU-b"]),
        ("4,5,6,7,8", 5, {"sweep_processes": 2}, ["4,5", "6,7"]),
        ("4,5", 2, {"sweep_parallel": 3}, ["4", "5", "4"]),
        ("4,5", 2, {"sweep_parallel": 1}, ["4"]),
        ("", 0, {}, [None]),
        (None, 0, {"sweep_parallel": 2, "sweep_processes": 2}, [None, None]),
    ],
)
def test_the_slots_of_the_visible_gpus(variable, count, options, slots, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    monkeypatch.setattr(device, "accelerator_count", lambda: count)
    found = placement.slots(SweepOptions(**options), placement.visible_gpus())
    assert [slot.environment.get("CUDA_VISIBLE_DEVICES") for slot in found] == slots


def test_a_new_worker_imports_no_torch_before_it_knows_its_gpus():
    """CUDA reads CUDA_VISIBLE_DEVICES once. These are what a spawned process imports before `serve` sets it."""
    source = "import sys, hf_clm.cli, hf_clm.sweep.worker; print('torch' in sys.modules)"
    assert support.finish([sys.executable, "-c", source]) == "False\n"


def test_a_trial_cannot_have_more_gpus_than_there_are():
    with pytest.raises(UserError, match="sweep_processes 4 needs as many GPUs for a trial, and this process sees 2"):
        placement.slots(SweepOptions(sweep_processes=4), ["0", "1"])
