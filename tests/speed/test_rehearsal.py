"""Whole runs with the decisions of a T4, an A100, an H100 and an Apple GPU, against a plain float32 loop."""

import dataclasses
import importlib.util
import itertools
from pathlib import Path

import pytest
import torch
from bitsandbytes import functional
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, set_seed

from tests import support

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton")
STEPS = 4
GLOBAL_BATCH = 8
BLOCK_SIZE = 16
END_OF_TEXT = 2
# With so large an epsilon, an update follows the size of its gradient and not only its sign.
OPTIMIZER = {"learning_rate": 0.05, "adam_epsilon": 0.1, "max_grad_norm": 0.3}
BACKENDS = {"one": {}, "DDP": {}, "ZeRO-2": {"deepspeed": support.zero(2)}, "FSDP2": {"fsdp": True}}

NESTED_4BIT = {"load_in_4bit": True, "use_bnb_nested_quant": True}
IN_8BIT = {"load_in_8bit": True}
UNMERGED = {"merge_micro_batches": 1}
FP16 = {"fp16": True}

FLEX = "flex attention"
MASK = "isolated by one mask"
OUTSIDE = "no padding outside attention"
PER_BLOCK = "compiled per block"
GRAPHS = "compiled whole, CUDA graphs"
DEQUANTIZED = "weights dequantized for each matmul"

GUARD = ("spike_guard.py",)  # It must read the gradient's norm where the optimizer cannot skip a step by itself.


@dataclasses.dataclass
class Case:
    backend: str
    device: str
    data: str
    plan: list[str]  # Words that the plan must have.
    _: dataclasses.KW_ONLY
    lora: bool = False
    checkpointing: bool = False
    settings: dict = dataclasses.field(default_factory=dict)
    # One is for the body. Another is for flex attention alone, which the check of the uncompiled path runs.
    compilations: int = 1
    reads: tuple[str, ...] = ()  # Who reads the device in a step.
    model_type: str = "llama"
    # Compiling a body whole takes time for each block, so only the first two cases do it with more than one.
    blocks: int = 2
    device_changes: dict = dataclasses.field(default_factory=dict)


CASES = [
    Case("one", "H100", "dense", [GRAPHS, "Triton", "clipping inside"], settings=UNMERGED),
    Case("one", "A100", "ragged", [FLEX, GRAPHS, "fused LoRA", "merged"], lora=True, compilations=2),
    Case("one", "T4", "isolated", [MASK, PER_BLOCK], checkpointing=True, settings=FP16, reads=GUARD),
    Case("one", "H100", "isolated", [MASK, GRAPHS], model_type="gpt2", blocks=1),
    Case("one", "H100", "ragged", [FLEX], lora=True, settings={"max_steps": 50, "lora_target_modules": ["v_proj"]}),
    Case("one", "Apple", "ragged", [OUTSIDE], lora=True, checkpointing=True, compilations=0, reads=GUARD),
    Case("one", "Apple", "dense", ["head loss", "no attention mask"], compilations=0, reads=GUARD),
    Case("one", "Apple", "isolated", [MASK], lora=True, compilations=0, reads=GUARD),
    Case("DDP", "H100", "ragged", [FLEX, GRAPHS], settings=UNMERGED, compilations=2, blocks=1),
    Case("DDP", "T4", "dense", [GRAPHS], lora=True, settings=FP16, reads=GUARD, blocks=1),
    Case("DDP", "A100", "isolated", [FLEX, PER_BLOCK], lora=True, checkpointing=True, compilations=2),
    Case("ZeRO-2", "H100", "isolated", [FLEX, PER_BLOCK], lora=True, compilations=2),
    Case("ZeRO-2", "T4", "ragged", [OUTSIDE, PER_BLOCK], checkpointing=True, settings=UNMERGED),
    Case("ZeRO-2", "A100", "dense", [PER_BLOCK], settings={"bf16": True}),
    Case("FSDP2", "H100", "dense", [PER_BLOCK], lora=True, checkpointing=True, reads=GUARD),
    Case("FSDP2", "T4", "ragged", [OUTSIDE, PER_BLOCK], settings=UNMERGED, reads=GUARD),
    Case(
        "FSDP2",
        "A100",
        "isolated",
        [FLEX, PER_BLOCK, "gradients sharded"],
        settings=UNMERGED,
        compilations=2,
        reads=GUARD,
        device_changes={"memory": 2**30},
    ),
]
QUANTIZED_CASES = [
    Case(
        "one",
        "A100",
        "ragged",
        [FLEX, GRAPHS, DEQUANTIZED, "merged"],
        lora=True,
        settings=NESTED_4BIT,
        compilations=2,
        blocks=1,
    ),
    Case(
        "one",
        "T4",
        "dense",
        [PER_BLOCK, DEQUANTIZED, "fused DoRA"],
        lora=True,
        checkpointing=True,
        settings=IN_8BIT | FP16 | {"use_dora": True},
        reads=GUARD,
    ),
]
LAUNCHES = {
    "one-quantized": QUANTIZED_CASES,
    "one-compiled": CASES[:4],
    "one-uncompiled": CASES[4:8],
    **{backend: [case for case in CASES if case.backend == backend] for backend in ("DDP", "ZeRO-2", "FSDP2")},
}


def test_the_cases_cover_every_pair():
    for one, other in itertools.combinations(("backend", "device", "data", "lora", "checkpointing"), 2):
        wanted = set(itertools.product(values_of(one), values_of(other)))
        wanted -= {(backend, "Apple") for backend in ("DDP", "ZeRO-2", "FSDP2")}  # It trains on one process only.
        assert {(getattr(case, one), getattr(case, other)) for case in CASES} == wanted


def values_of(field):
    return {getattr(case, field) for case in CASES}


def samples_of(case):
    """Each sample as its documents, for one step more than the run takes."""
    count = (STEPS + 1) * GLOBAL_BATCH
    samples = []
    if case.data == "dense":
        samples = [[row] for row in support.id_rows(count, shortest=BLOCK_SIZE, longest=BLOCK_SIZE)]
    elif case.data == "ragged":
        # The steps differ in size, so that the padded shape changes too.
        for step, longest in enumerate((12, 100, 40, 9, 60)):
            samples += [[row] for row in support.id_rows(GLOBAL_BATCH, shortest=3, longest=longest, seed=step)]
    else:
        rows = support.id_rows(count, shortest=BLOCK_SIZE - 2, longest=BLOCK_SIZE - 2)
        for row, border in zip(rows, itertools.cycle([5, 9, 2, 11, 7]), strict=False):
            samples.append([[*row[:border], END_OF_TEXT], [*row[border:], END_OF_TEXT]])
    return samples


def run_of(case, folder):
    """What `rehearsal.rehearse` takes. This also writes the run's model and data."""
    # A dropout too small to drop anything takes the same path as any other.
    dropout = {"attn_pdrop": 1e-9} if case.model_type == "gpt2" else {}
    model = support.tiny_model(case.model_type, num_hidden_layers=case.blocks, max_position_embeddings=128, **dropout)
    model.bfloat16().float().save_pretrained(folder / "base")  # DeepSpeed's bf16 mode rounds the weights as it starts.
    settings = {
        "model_name_or_path": str(folder / "base"),
        "train_file": support.write_jsonl(folder / "rows.jsonl", itertools.chain(*samples_of(case))),
        "output_dir": str(folder / "out"),
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "global_batch_size": GLOBAL_BATCH,
        "max_steps": 100_000,  # So long a run repays compiling. The rehearsal ends it early.
        "logging_steps": 1000,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "lr_scheduler_type": "constant",
        "weight_decay": 0,
        "activation_checkpointing": case.checkpointing,
        **OPTIMIZER,
        **BACKENDS[case.backend],
    }
    if case.data == "isolated":
        settings |= {"packing": True, "isolate_documents": True, "block_size": BLOCK_SIZE}
    if case.lora:
        settings["lora_r"] = 4
    return {
        "device": case.device,
        "device_changes": case.device_changes,
        "interpret": "Triton" in case.plan,
        "settings": settings | case.settings,
    }


def starting_model(case, folder):
    """Plain, with the values that any quantization leaves."""
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    for layer in model.get_decoder().modules():
        if not isinstance(layer, torch.nn.Linear):
            continue
        if case.settings.get("load_in_4bit"):
            packed = functional.quantize_4bit(layer.weight.data, quant_type="nf4", compress_statistics=True)
            layer.weight.data = functional.dequantize_4bit(*packed)
        elif case.settings.get("load_in_8bit"):
            codes, scales, _ = functional.int8_vectorwise_quant(layer.weight.data.half())
            layer.weight.data = functional.int8_vectorwise_dequant(codes, scales)
    return model


def plain_weights(case, folder):
    model = starting_model(case, folder)
    if case.lora:
        set_seed(42)
        targets = case.settings.get("lora_target_modules", "all-linear")
        use_dora = case.settings.get("use_dora", False)
        config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules=targets, use_dora=use_dora)
        model = get_peft_model(model, config)
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=OPTIMIZER["learning_rate"],
        betas=(0.9, 0.98),
        eps=OPTIMIZER["adam_epsilon"],
        weight_decay=0,
    )
    samples = samples_of(case)
    for step in range(STEPS):
        documents = list(itertools.chain(*samples[step * GLOBAL_BATCH : (step + 1) * GLOBAL_BATCH]))
        predicted = sum(len(document) - 1 for document in documents)
        (support.summed_loss(model, documents) / predicted).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), OPTIMIZER["max_grad_norm"])
        if not case.lora:  # Otherwise the test would not show that clipping works.
            assert norm > OPTIMIZER["max_grad_norm"]
        optimizer.step()
        optimizer.zero_grad()
    if case.lora:
        model = model.merge_and_unload()
    return model.state_dict()


def check_weights(case, folder):
    """Each tensor must have moved as the plain loop's did."""
    initial = starting_model(case, folder).state_dict()
    found = support.weights(folder / "out")
    wanted = plain_weights(case, folder)
    in_half_precision = case.device in ("A100", "H100") or case.settings.get("fp16")
    tolerance = 0.05 if in_half_precision else 2e-3
    for name in support.weights(folder / "base"):
        error = (found[name] - wanted[name]).norm()
        moved = (wanted[name] - initial[name]).norm()
        assert error <= tolerance * moved + 1e-6, name


def check_plan_and_compilations(case, facts):
    assert all(words in facts["plan"] for words in case.plan)
    assert ("compiled" in facts["plan"]) == any("compiled" in words for words in case.plan)
    assert facts["compilations"] == case.compilations
    assert facts["compilations_in_steps"] == 0
    assert facts["graph_breaks"] == []


def check_work_on_the_device(case, facts):
    observed_steps = STEPS - 1
    reads = facts["reads"]
    if case.backend == "ZeRO-2":  # Its engine reads the norm and the overflow, which we cannot prevent.
        reads = [reader for reader in reads if reader not in ("deepspeed", "accelerate")]
    assert reads == list(case.reads) * observed_steps
    forwards_per_micro_batch = 2 if case.checkpointing else 1
    assert facts["attentions"] == case.blocks * observed_steps * facts["micro_batches"] * forwards_per_micro_batch
    if case.device == "Apple":
        assert not facts["float64"]


def check_fsdp_gradients(case, facts, folder):
    assert facts["reduced_in"] == (["torch.float32"] if case.backend == "FSDP2" else [])
    if case.backend == "FSDP2" and facts["micro_batches"] > 1:
        whole = 4 * sum(weight.numel() for weight in support.weights(folder / "base").values())
        wanted = whole / 2 if "gradients sharded" in case.plan else whole
        assert facts["gradient_bytes"] == pytest.approx(wanted, rel=0.01)
        assert facts["gradient_bytes"] == pytest.approx(facts["estimated_gradient_bytes"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("launch", LAUNCHES)
def test_training(launch):
    cases = {Path(f"case-{number}"): case for number, case in enumerate(LAUNCHES[launch])}
    runs = [run_of(case, folder) for folder, case in cases.items()]
    target = ("-m", "tests.speed.rehearsal")
    if any(
        run["interpret"] for run in runs
    ):  # Triton reads the variable on import, and a fork has imported it already.
        output = support.finish(support.command(runs, target=target), TRITON_INTERPRET="1")
    else:
        output = support.forked(runs, processes=0 if launch.startswith("one") else 2, target=target)

    assert " is off" not in output and "warning:" not in output
    in_float32 = [case for case in cases.values() if case.device == "T4" and not case.settings.get("fp16")]
    assert output.count("--fp16 is much faster") == len(in_float32)
    for folder, case in cases.items():
        facts = support.read(folder / "out", "facts.json")
        print(case, facts)  # pytest shows this if an assertion fails.
        check_weights(case, folder)
        check_plan_and_compilations(case, facts)
        check_work_on_the_device(case, facts)
        check_fsdp_gradients(case, facts, folder)
