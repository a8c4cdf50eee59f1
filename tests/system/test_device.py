"""What follows from each kind of device, where no whole run is needed to show it."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

import hf_clm
from benchmarks.workloads import WORKLOADS
from hf_clm.checkpoints import snapshot
from hf_clm.data.sampling.workload import Workload
from hf_clm.model.skeleton import empty_model
from hf_clm.speed.tuning import expected_tuning
from hf_clm.system import device
from tests import support

CPU = torch.device("cpu")
H100 = dataclasses.replace(device.nvidia(CPU, "NVIDIA H100 80GB HBM3", (9, 0)), memory=79 * 2**30, triton=True)


def test_no_other_file_asks_which_device_it_is():
    package = Path(hf_clm.__file__).parent
    asks = re.compile(
        r"(device|place)\.type\b|\.is_(cuda|mps)\b|torch\.(cuda|mps|accelerator)\b|\.kind (==|!=|in) .*(cpu|cuda|mps)"
    )
    assert [path.name for path in package.rglob("*.py") if asks.search(path.read_text())] == ["device.py"]


@pytest.mark.parametrize(
    ("name", "capability", "bf16", "fp8", "peak"),
    [
        ("Tesla T4", (7, 5), False, False, 65e12),
        ("NVIDIA A100-SXM4-80GB", (8, 0), True, False, 312e12),
        ("NVIDIA L40S", (8, 9), True, True, 362e12),
        ("NVIDIA H100 PCIe", (9, 0), True, True, 756e12),
        ("NVIDIA T400", (7, 5), False, False, None),
    ],
)
def test_nvidias(name, capability, bf16, fp8, peak):
    gpu = device.nvidia(CPU, name, capability)
    assert (gpu.bf16, gpu.fp8, gpu.peak_flops) == (bf16, fp8, peak)
    assert bf16 or not gpu.flex_attention


def test_an_apple_gpus_optimizer_and_memory_error():
    assert [device.apple(CPU, version).fused_adam_scales for version in ("2.11.0", "2.12.1", "2.13.0+cpu")] == [
        False, False, True
    ]  # fmt: skip
    assert device.is_out_of_memory(
        RuntimeError("MPS backend out of memory (MPS allocated: 17.00 GB, other allocations")
    )
    assert not device.is_out_of_memory(RuntimeError("size mismatch"))


def test_an_apple_gpus_random_state_is_saved_and_restored(settings, monkeypatch):
    state, restored = torch.arange(44, dtype=torch.uint8), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: state)
    monkeypatch.setattr(torch.mps, "set_rng_state", restored.append)
    apple = device.apple(torch.device("mps"), "2.13.0")
    for method in (device.Device.random_state, device.Device.restore_random_state):
        monkeypatch.setattr(device.Device, method.__name__, lambda _, given, method=method: method(apple, given))
    hf_clm.train(settings, max_steps=2)
    hf_clm.train(settings, max_steps=3)
    assert len(restored) == 1 and torch.equal(restored[0], state)
    assert snapshot.random_state(apple, False).keys() == {"python", "numpy", "cpu", "mps"}


def plan_on_an_h100(monkeypatch, name, steps, processes=1, **given):
    monkeypatch.setattr(device, "describe", lambda place: H100)
    work = WORKLOADS[name]
    model = empty_model(AutoConfig.for_model(work.model_type, **work.config), torch.float32)
    with hf_clm.config.launch.planning_for(processes):
        args = hf_clm.ClmTrainingArguments(
            "out", use_cpu=True, per_device_train_batch_size=work.batch, gradient_accumulation_steps=work.accumulation,
            merge_micro_batches=work.merged // work.batch, **given,
        )  # fmt: skip
        setup = support.setup_for(model, args, Workload(work.block, work.block, steps=steps), H100)
    return [part for part in expected_tuning(setup).labels if "compiled" in part or "graphs" in part]


@pytest.mark.parametrize(
    ("name", "steps", "processes", "plan"),
    [
        ("gptj", 8000, 1, ["compiled whole", "CUDA graphs"]),
        ("gptj", 8000, 8, ["compiled whole", "CUDA graphs"]),
        ("gptj", 500, 1, []),
        ("gpt2", 20, 1, []),
        ("gpt2", 5000, 8, ["compiled whole"]),
        ("llama1b", 1000, 1, ["compiled whole"]),
        ("llama1b", 1000, 8, ["compiled per block"]),
    ],
)
def test_what_is_compiled(name, steps, processes, plan, monkeypatch):
    assert plan_on_an_h100(monkeypatch, name, steps, processes) == plan


def test_a_mode_that_asks_for_graphs_gets_them_only_where_they_are_safe(monkeypatch, capsys):
    hf_clm.system.console.forget_notes()
    given = {"torch_compile_mode": "reduce-overhead"}
    assert plan_on_an_h100(monkeypatch, "gpt2", 20, **given) == ["compiled whole", "CUDA graphs"]
    assert plan_on_an_h100(monkeypatch, "gpt2", 20, **given, activation_checkpointing=True) == ["compiled per block"]
    assert "CUDA graphs is off: the body is compiled per block" in capsys.readouterr().out


def test_neftune_reaches_a_compiled_model(settings):
    settings |= {"packing": True, "block_size": 16, "max_steps": 2, "neftune_noise_alpha": 5.0}
    hf_clm.train(settings, output_dir="eager")
    hf_clm.train(settings, torch_compile_backend="eager")
    assert support.distance("out", "eager") < 1e-5
