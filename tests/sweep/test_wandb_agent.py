"""A wandb sweep that drives `hf-clm train`: wandb's own agent and client, against a stand-in for its server."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from hf_clm.checkpoints import lock
from hf_clm.config.settings import from_command_line
from tests import support
from tests.servers import serving
from tests.test_docs import blocks

CHOSEN = {
    "learning_rate": 1e-05,
    "lora_r": 4,
    "lora_target_modules": ["q_proj", "v_proj"],
    "add_tokens": ["<a>", "<b>"],
    "use_rslora": False,
    "warmup_steps": None,
    "lr_scheduler_kwargs": {"pct_start": 0.2},
    "config_overrides.attention_bias": True,
    "batch_size": 4,
}


def as_wandb_stores(parameters):
    return {key: {"value": value} for key, value in parameters.items()}


@pytest.fixture
def agent(monkeypatch):
    """The variables and files that the agent leaves for a trial. Gives each macro's words."""
    parameter_file = Path("wandb/sweep-s1/config-r1.yaml").absolute()
    save_config_file_from_dict(str(parameter_file), as_wandb_stores(CHOSEN))
    macros = create_sweep_command_args({"args": as_wandb_stores(CHOSEN)})
    parameter_file.with_suffix(".json").write_text(macros["args_json"][0])
    for name, value in {"SWEEP_ID": "s1", "RUN_ID": "r1", "SWEEP_PARAM_PATH": str(parameter_file)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    Path("rows.jsonl").touch()
    shared = {"model_name_or_path": "base", "train_file": "rows.jsonl", "learning_rate": 1, "use_rslora": True}
    Path("run.yaml").write_text(yaml.dump({**shared, "lora_r": 1, "config_overrides": {"num_hidden_layers": 1}}))
    return {**macros, "args_json_file": [str(parameter_file.with_suffix(".json"))]}


@pytest.mark.parametrize("macro", ["args", "args_no_equals", "args_json_file"])
def test_the_agents_parameters_beat_the_file_in_each_of_their_forms(macro, agent):
    settings = from_command_line(["run.yaml", *agent[macro]])
    assert settings.in_effect == {
        "model_name_or_path": "base",
        "train_file": "rows.jsonl",
        "learning_rate": 1e-5,
        "lora_r": 4,
        "lora_target_modules": ["q_proj", "v_proj"],
        "add_tokens": ["<a>", "<b>"],
        "use_rslora": False,
        "lr_scheduler_kwargs": {"pct_start": 0.2},
        "config_overrides": {"num_hidden_layers": 1, "attention_bias": True},
        "per_device_train_batch_size": 4,
        "report_to": ["wandb"],
    }
    assert settings.notices == []


def test_a_parameter_that_the_command_lacks_gets_a_note(agent):
    (notice,) = from_command_line(["run.yaml", *(flag for flag in agent["args"] if "rslora" not in flag)]).notices
    assert "the wandb sweep chose use_rslora False, and this run has True" in notice


@pytest.mark.parametrize(
    ("flags", "output_dir"),
    [
        ("--output_dir free", "free"),
        ("--output_dir runs/taken", "runs/taken/r1"),
        ("--run_name taken", "runs/r1"),
        ("--output_dir runs/taken-r1", "runs/taken-r1"),
        ("--output_dir runs/taken --overwrite_output_dir --resume_from_checkpoint false", "runs/taken"),
    ],
)
def test_a_trial_leaves_the_named_folder_only_if_another_run_has_it(flags, output_dir, agent):
    for folder in ("runs/taken", "runs/taken-r1"):
        with lock.locked(Path(folder)):
            pass
    assert from_command_line(["run.yaml", *flags.split()]).get("output_dir") == output_dir


def test_a_file_can_name_each_trials_folder_as_the_page_says(agent):
    (line,) = re.findall(r"`(run_name: \$.*?)`", (support.ROOT / "docs/sweeps.md").read_text())
    Path("run.yaml").write_text(Path("run.yaml").read_text() + line)
    assert from_command_line(["run.yaml"]).get("run_name") == "r1"


def test_the_agents_file_alone_is_the_settings_file(agent):
    (file,) = agent["args_json_file"]
    Path(file).write_text(json.dumps({"model_name_or_path": "base", "train_file": "rows.jsonl", "batch_size": 4}))
    assert from_command_line([file, "--per_device_train_batch_size", "2"]).get("per_device_train_batch_size") == 2


@pytest.mark.parametrize("path", ["", "empty.yaml"])
def test_a_variable_that_names_no_parameters_is_no_obstacle(path, agent, monkeypatch):
    Path("empty.yaml").touch()
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", path)
    assert from_command_line(["run.yaml"]).notices == []


class Server:
    """It hands out one trial at a time, and keeps what each run sends."""

    def __init__(self, config, trials):
        self.config = config
        self.waiting = [
            {"type": "run", "run_id": run_id, "program": "", "args": as_wandb_stores(chosen)}
            for run_id, chosen in trials.items()
        ]
        self.sweep_of_run = {}
        self.summaries = {}
        self.exit_codes = {}

    def answer(self, path, body):
        request = json.loads(body) if body.startswith(b"{") else {}
        if path.endswith("/file_stream"):
            run_id = path.split("/")[-2]
            for line in request.get("files", {}).get("wandb-summary.json", {}).get("content", []):
                self.summaries[run_id] = json.loads(line)
            if request.get("complete"):
                self.exit_codes[run_id] = request["exitcode"]
            return 200, {}
        return 200, {"data": self._data(request.get("query", ""), request.get("variables"))}

    def _data(self, query, variables):
        if "SweepWithRuns" in query:
            return {"project": {"sweep": {"config": self.config, "runs": {"edges": []}}}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            is_free = self.waiting and not json.loads(variables["runState"])
            return {"agentHeartbeat": {"commands": json.dumps([self.waiting.pop(0)] if is_free else [])}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "upsertBucket" in query:
            self.sweep_of_run.setdefault(variables["name"], variables.get("sweep"))
            project = {"id": "p", "name": "pets", "entity": {"id": "e", "name": "team"}}
            run = {"id": "r", "name": variables["name"], "displayName": variables["name"], "project": project}
            return {"upsertBucket": {"bucket": run, "inserted": True}}
        viewer = {"id": "u", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "model": None}


@pytest.mark.slow
def test_the_real_agent_runs_the_pages_sweep(settings, monkeypatch):
    ((_, config),) = [block for block in blocks(support.ROOT / "docs/sweeps.md", "yml") if "command:" in block[1]]
    Path("run.yaml").write_text(yaml.dump({**settings, "output_dir": "out", "max_steps": 2}))
    server = Server(config, {"r1": {"learning_rate": 1e-05}})
    quick_agent = "import wandb.cli.cli, wandb.wandb_agent as a; a.Agent.POLL_INTERVAL = 0.1; wandb.cli.cli.cli()"
    with serving(server.answer) as address:
        command = [sys.executable, "-c", quick_agent, "agent", "--count", "1", "team/pets/s1"]
        output = support.finish(command, WANDB_BASE_URL=address, WANDB_API_KEY="k" * 40)

    assert (server.exit_codes, server.sweep_of_run) == ({"r1": 0}, {"r1": "s1"}), output
    assert support.read("out", "args.json")["learning_rate"] == 1e-05
    metric = yaml.safe_load(config)["metric"]["name"]
    assert server.summaries["r1"][metric] == support.logged("out", "eval/loss")[-1]

    # The same trial would resume there, and the next one gets a folder of its own.
    monkeypatch.setenv("WANDB_SWEEP_ID", "s1")
    for run_id, folder in [("r1", "out"), ("r2", "out/r2")]:
        monkeypatch.setenv("WANDB_RUN_ID", run_id)
        assert from_command_line(["run.yaml"]).get("output_dir") == folder
