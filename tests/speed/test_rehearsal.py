"""Whole runs with the decisions of a T4, an A100, an H100 and an Apple GPU, against a plain float32 loop."""

import dataclasses
import importlib.util
import itertools
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, set_seed

from tests import support

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton")
STEPS, BATCH, BLOCK, END = 4, 8, 16, 2
OPTIMIZER = {"learning_rate": 0.05, "adam_epsilon": 0.1, "max_grad_norm": 0.3}  # so that an update follows its gradient
BACKENDS = {"one": {}, "DDP": {}, "ZeRO-2": {"deepspeed": support.zero(2)}, "FSDP2": {"fsdp": True}}
UNMERGED, FP16 = {"merge_micro_batches": 1}, {"fp16": True}
FLEX, MASK, OUTSIDE = "flex attention", "isolated by one mask", "no padding outside attention"
WHOLE, BLOCKS, GRAPHS = "compiled whole", "compiled per block", "compiled whole, CUDA graphs"


@dataclasses.dataclass
class Case:
    backend: str
    device: str
    data: str
    lora: bool
    checkpointing: bool
    plan: list[str]  # words that it must have
    given: dict = dataclasses.field(default_factory=dict)
    # One for the body, and one for flex attention alone, which the check of the uncompiled path runs.
    compilations: int = 1
    reads: tuple[str, ...] = ()  # who reads the device in a step
    kind: str = "llama"
    changes: dict = dataclasses.field(default_factory=dict)  # to the device


GUARD = ("spike_guard.py",)  # it must see the norm where the optimizer cannot skip a step by itself
CASES = [
    Case("one", "H100", "dense", False, False, [GRAPHS, "Triton", "clipping inside"], UNMERGED),
    Case("one", "A100", "ragged", True, False, [FLEX, GRAPHS, "fused LoRA", "merged"], compilations=2),
    Case("one", "T4", "isolated", False, True, [MASK, BLOCKS], FP16, reads=GUARD),
    Case("one", "H100", "isolated", False, False, [MASK, GRAPHS], kind="gpt2"),
    Case("one", "H100", "ragged", True, False, [FLEX], {"max_steps": 50, "lora_target_modules": ["v_proj"]}),
    Case("one", "Apple", "ragged", True, True, [OUTSIDE], compilations=0, reads=GUARD),
    Case("one", "Apple", "dense", False, False, ["head loss", "no attention mask"], compilations=0, reads=GUARD),
    Case("one", "Apple", "isolated", True, False, [MASK], compilations=0, reads=GUARD),
    Case("DDP", "H100", "ragged", False, False, [FLEX, GRAPHS], UNMERGED, compilations=2),
    Case("DDP", "T4", "dense", True, False, [GRAPHS], FP16, reads=GUARD),
    Case("DDP", "A100", "isolated", True, True, [FLEX, BLOCKS], compilations=2),
    Case("ZeRO-2", "H100", "isolated", True, False, [FLEX, BLOCKS], compilations=2),
    Case("ZeRO-2", "T4", "ragged", False, True, [OUTSIDE, BLOCKS], UNMERGED),
    Case("ZeRO-2", "A100", "dense", False, False, [BLOCKS], {"bf16": True}),
    Case("FSDP2", "H100", "dense", True, True, [BLOCKS], reads=GUARD),
    Case("FSDP2", "T4", "ragged", False, False, [OUTSIDE, BLOCKS], UNMERGED, reads=GUARD),
    Case("FSDP2", "A100", "isolated", False, False, [FLEX, BLOCKS, "gradients sharded"], UNMERGED, 2, GUARD,
         changes={"memory": 2**30}),
]  # fmt: skip
LAUNCHES = {
    "one-compiled": CASES[:4],
    "one-uncompiled": CASES[4:8],
    **{backend: [case for case in CASES if case.backend == backend] for backend in ("DDP", "ZeRO-2", "FSDP2")},
}


def test_the_cases_cover_every_pair():
    for one, other in itertools.combinations(("backend", "device", "data", "lora", "checkpointing"), 2):
        wanted = set(itertools.product(*({getattr(case, key) for case in CASES} for key in (one, other))))
        wanted -= {(backend, "Apple") for backend in ("DDP", "ZeRO-2", "FSDP2")}  # it trains on one process only
        assert {(getattr(case, one), getattr(case, other)) for case in CASES} == wanted


def samples_of(case):
    """Each sample as its documents."""
    count = STEPS * BATCH + BATCH
    if case.data == "dense":
        return [[row] for row in support.id_rows(count, BLOCK, BLOCK)]
    if case.data == "ragged":  # steps of unlike size, so that the padded shape changes too
        return [[row] for step in range(5) for row in support.id_rows(BATCH, 3, (12, 100, 40, 9, 60)[step], seed=step)]
    cuts = itertools.cycle([5, 9, 2, 11, 7])
    rows = zip(support.id_rows(count, BLOCK - 2, BLOCK - 2), cuts, strict=False)
    return [[[*row[:cut], END], [*row[cut:], END]] for row, cut in rows]


def run_of(case, folder):
    # A dropout too small to drop anything takes the same path as any other.
    changes = {"attn_pdrop": 1e-9} if case.kind == "gpt2" else {}
    model = support.tiny_model(case.kind, max_position_embeddings=128, **changes)
    model.bfloat16().float().save_pretrained(folder / "base")  # DeepSpeed's bf16 mode rounds the weights as it starts
    settings = {
        "model_name_or_path": str(folder / "base"), "output_dir": str(folder / "out"), "use_cpu": True,
        "train_file": support.write_jsonl(folder / "rows.jsonl", itertools.chain(*samples_of(case))),
        "per_device_train_batch_size": 2, "global_batch_size": BATCH, "max_steps": 100_000, "logging_steps": 1000,
        "train_sampling_strategy": "sequential", "lr_scheduler_type": "constant", "weight_decay": 0,
        "activation_checkpointing": case.checkpointing, "save_strategy": "no", **OPTIMIZER, **BACKENDS[case.backend],
    }  # fmt: skip
    if case.data == "isolated":
        settings |= {"packing": True, "isolate_documents": True, "block_size": BLOCK}
    if case.lora:
        settings["lora_r"] = 4
    interpret = case.backend == "one" and case.device == "H100" and case.data == "dense"
    return {"device": case.device, "changes": case.changes, "interpret": interpret, "settings": settings | case.given}


def plain_weights(case, folder):
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    if case.lora:
        set_seed(42)
        targets = case.given.get("lora_target_modules", "all-linear")
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules=targets))
    rate, epsilon, max_norm = OPTIMIZER.values()
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.98), epsilon, weight_decay=0)
    for step in range(STEPS):
        documents = list(itertools.chain(*samples_of(case)[step * BATCH :][:BATCH]))
        (support.summed_loss(model, documents) / sum(len(row) - 1 for row in documents)).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm) > max_norm or case.lora
        optimizer.step()
        optimizer.zero_grad()
    return (model.merge_and_unload() if case.lora else model).state_dict()


def check_weights(case, folder):
    """Each tensor must have moved as the plain loop's did."""
    start, found, wanted = (
        support.weights(folder / "base"),
        support.weights(folder / "out"),
        plain_weights(case, folder),
    )
    half = case.device in ("A100", "H100") or case.given.get("fp16")
    for name in start:
        error, moved = (found[name] - wanted[name]).norm(), (wanted[name] - start[name]).norm()
        assert error <= (0.05 if half else 2e-3) * moved + 1e-6, name


@pytest.mark.slow
@pytest.mark.parametrize("launch", LAUNCHES)
def test_training(launch):
    cases = {Path(f"case-{number}"): case for number, case in enumerate(LAUNCHES[launch])}
    runs = [run_of(case, folder) for folder, case in cases.items()]
    target = ("-m", "tests.speed.rehearsal")
    if any(run["interpret"] for run in runs):  # Triton reads the variable on import, which a fork has behind it.
        output = support.finish(support.command(runs, target=target), TRITON_INTERPRET="1")
    else:
        output = support.forked(runs, processes=0 if launch.startswith("one") else 2, target=target)

    assert " is off" not in output and "warning:" not in output
    in_float32 = [case for case in cases.values() if case.device == "T4" and not case.given.get("fp16")]
    assert output.count("--fp16 is much faster") == len(in_float32)
    for folder, case in cases.items():
        facts = support.read(folder / "out", "facts.json")
        print(case, facts)  # shown if an assertion fails
        check_weights(case, folder)
        assert all(words in facts["parts"] for words in case.plan)
        assert ("compiled" in facts["parts"]) == any("compiled" in words for words in case.plan)
        assert (facts["compilations"], facts["compilations_in_steps"]) == (case.compilations, 0)
        assert facts["graph_breaks"] == []
        reads = facts["reads"]
        if case.backend == "ZeRO-2":  # its engine reads the norm and the overflow, which we cannot prevent
            reads = [who for who in reads if who not in ("deepspeed", "accelerate")]
        assert reads == list(case.reads) * (STEPS - 1)
        assert facts["attentions"] == 2 * (STEPS - 1) * facts["passes"] * (2 if case.checkpointing else 1)
        assert not (case.device == "Apple" and facts["float64"])
        assert facts["reduced_in"] == (["torch.float32"] if case.backend == "FSDP2" else [])
        if case.backend == "FSDP2" and facts["passes"] > 1:
            whole = 4 * sum(weight.numel() for weight in support.weights(folder / "base").values())
            assert facts["gradient_bytes"] == pytest.approx(whole / 2 if case.changes else whole, rel=0.01)
            assert facts["gradient_bytes"] == pytest.approx(facts["estimated_gradient_bytes"], rel=0.01)
