"""The start-up check keeps right speed-ups on and turns wrong ones off, on models that round badly."""

import dataclasses
import itertools

import pytest
import torch
from peft import LoraConfig, get_peft_model

import hf_clm
from hf_clm.data.sampling.workload import Workload
from hf_clm.model.anatomy import blocks, parameter_count
from hf_clm.model.skeleton import model_to_probe
from hf_clm.speed import comparison, head_loss, objective
from hf_clm.speed.comparison import Disagreement
from hf_clm.speed.probe import Trial
from hf_clm.speed.speed_ups import document_mask, fused_lora, one_by_one
from hf_clm.speed.tuning import expected_tuning, tune
from hf_clm.system.device import device_at
from tests import support
from tests.speed import faults
from tests.speed.faults import PRECISIONS, RAGGED, arguments, ill_conditioned, probe_for

DROPOUT = {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}
MODELS = {"llama": {}, "gpt2": DROPOUT}
CHANGES = {"reversed": torch.neg, "missing": torch.zeros_like, "too large": lambda gradient: 1.25 * gradient}
COMPILED = {"torch_compile_backend": "aot_eager"}
DENSE = Workload(length=24, typical_length=24, steps=1)
ISOLATED = dataclasses.replace(DENSE, isolated=True)


@pytest.fixture(autouse=True)
def _with_float16(monkeypatch):
    support.give_the_cpu(monkeypatch, fp16=True)
    hf_clm.system.console.forget_notes()


@pytest.mark.parametrize("kind", MODELS)
def test_the_models_round_as_badly_as_trained_ones(kind):
    """SmolLM2-135M's own bfloat16 is off by about 0.3 in its worst tensor."""
    probe = probe_for(ill_conditioned(kind, **MODELS[kind]), arguments("bf16"))
    assert max(probe.rounding(Trial(probe.precision)).values()) > 0.25
    assert max(probe.rounding(Trial(probe.precision, fresh_weights=True)).values()) < 0.05


@pytest.mark.slow_after_first
@pytest.mark.parametrize("compiled", [{}, COMPILED], ids=["eager", "compiled"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", MODELS)
def test_the_right_path_is_accepted_and_a_wrong_gradient_in_any_tensor_is_not(kind, precision, compiled):
    model = ill_conditioned(kind, **MODELS[kind])
    args = arguments(precision, **compiled)
    path = expected_tuning(support.setup_for(model, args, DENSE)).objective
    probe = probe_for(model, args, DENSE)
    faults.check(probe, path)

    # The tensors take the faults in turn. Each precision starts with another, so every tensor meets every fault.
    first = list(PRECISIONS).index(precision)
    changes = itertools.islice(itertools.cycle(CHANGES.values()), first, None)
    for (name, _), change in zip(model.named_parameters(), changes, strict=False):
        with faults.wrong_gradient(model, path, name, change), pytest.raises(Disagreement, match=f"for {name} differs"):
            faults.check(probe, path)


def test_every_entry_of_a_large_gradient_counts():
    gradient = torch.zeros(51_200, 256)
    for row in (1, 25_001, 51_199):
        gradient.zero_()
        gradient[row, row % 256] = 1
        assert comparison.sketch(gradient).norm() == pytest.approx(1, abs=0.5)
    gradient.normal_()
    wanted = comparison.Outcome(1.0, {"head": comparison.sketch(gradient)})
    opposite = comparison.Outcome(1.0, {"head": comparison.sketch(-gradient)})
    assert comparison.relative_errors(opposite, wanted) == {"head": pytest.approx(2)}


def with_lost_bias(hidden, weight, bias, targets, head, rows):
    return head_loss.head_loss(hidden, weight, None, targets, head)


def with_scaled_logits(hidden, weight, bias, targets, head, rows):
    return head_loss.head_loss(hidden, weight, bias, targets, dataclasses.replace(head, scale=1.02))


def with_scaled_loss(hidden, weight, bias, targets, head, rows):
    return 1.02 * head_loss.head_loss(hidden, weight, bias, targets, head)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fault", [with_lost_bias, with_scaled_logits, with_scaled_loss])
def test_a_wrong_head_turns_only_itself_off(fault, precision, monkeypatch, capsys):
    monkeypatch.setattr(objective, "head_loss", fault)
    tuning = tune(ill_conditioned("gptj", **DROPOUT), arguments(precision), RAGGED)
    assert tuning.objective.head is None and "no padding" in tuning.labels
    assert capsys.readouterr().out.count(" is off") == 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_fault_that_only_half_precision_has(precision, monkeypatch, capsys):
    def fault(hidden, weight, bias, targets, head, rows):
        return head_loss.head_loss(hidden, weight.detach() if head.dtype else weight, bias, targets, head)

    monkeypatch.setattr(objective, "head_loss", fault)
    assert tune(ill_conditioned("llama"), arguments(precision), RAGGED).objective.head is None
    assert "its gradient for lm_head.weight differs" in capsys.readouterr().out


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_leak_between_documents(kind, precision, monkeypatch, capsys):
    attend = one_by_one.Lengths.attend

    def as_one_document(self, *rest):
        return attend(one_by_one.Lengths([sum(self.lengths)]), *rest)

    monkeypatch.setattr(one_by_one.Lengths, "attend", as_one_document)
    tuning = tune(ill_conditioned(kind, **MODELS[kind]), arguments(precision), ISOLATED)
    assert "attention by document is off" in capsys.readouterr().out
    assert tuning.objective.layout.by_document is document_mask.arrange


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", MODELS)
def test_a_leak_in_compiled_code_alone(kind, monkeypatch, capsys):
    attend = document_mask.Mask.attend

    def leaky(self, *rest):
        if torch.compiler.is_compiling():
            return attend(document_mask.Mask(torch.ones_like(self.allowed).tril()), *rest)
        return attend(self, *rest)

    monkeypatch.setattr(document_mask.Mask, "attend", leaky)
    torch.compiler.reset()
    args = arguments("bf16", torch_compile_backend="eager")
    tuning = tune(ill_conditioned(kind, **MODELS[kind]), args, ISOLATED)
    assert "compilation is off" in capsys.readouterr().out and tuning.objective.compiled is None


@pytest.mark.slow
def test_a_frozen_bias_that_compiled_code_alone_loses(capsys):
    model = ill_conditioned("gpt2", **DROPOUT)
    layer = model.transformer.h[1].mlp.c_proj
    layer.bias.requires_grad_(False)
    layer.register_forward_hook(lambda _, __, output: output - layer.bias if torch.compiler.is_compiling() else output)
    torch.compiler.reset()
    assert tune(model, arguments("bf16", torch_compile_backend="eager"), RAGGED).objective.compiled is None
    assert "compilation is off: the last hidden states differ" in capsys.readouterr().out


def test_a_compiler_with_its_own_dropout_draws_is_checked_without_dropout(capsys):
    def backend(graph, _):
        def run(*inputs):
            torch.rand(7)
            return graph(*inputs)

        return run

    torch._dynamo.register_backend(backend, "draws_first")
    tuning = tune(ill_conditioned("gpt2", **DROPOUT), arguments("bf16", torch_compile_backend="draws_first"), RAGGED)
    assert "compiled whole" in tuning.labels and " is off" not in capsys.readouterr().out


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("kind", MODELS)
def test_adapters_that_start_at_zero_hide_no_fault(kind, dropout, monkeypatch, capsys):
    config = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=dropout, fan_in_fan_out=kind == "gpt2"
    )
    model = get_peft_model(ill_conditioned(kind, **MODELS[kind]), config)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert "fused LoRA" in tune(model, arguments("bf16"), RAGGED).labels
    assert support.distance(before, model.state_dict()) == 0

    backward = fused_lora._FusedLora.backward
    lost = 1 if dropout else 4  # These are the places of `dropped` and `down` among forward's arguments.

    def losing_one_gradient(context, gradient):
        gradients = list(backward(context, gradient))
        gradients[lost] = None
        return tuple(gradients)

    monkeypatch.setattr(fused_lora._FusedLora, "backward", staticmethod(losing_one_gradient))
    assert "fused LoRA" not in tune(model, arguments("bf16"), RAGGED).labels
    assert "fused LoRA is off: its gradient for" in capsys.readouterr().out


def test_weights_in_half_precision_are_checked_in_float32_and_left_as_they_are(monkeypatch):
    model = ill_conditioned("llama").bfloat16()
    before = {name: (parameter.data_ptr(), parameter.dtype) for name, parameter in model.named_parameters()}
    assert "head loss in chunks" in tune(model, arguments("fp32"), RAGGED).labels
    assert before == {name: (parameter.data_ptr(), parameter.dtype) for name, parameter in model.named_parameters()}
    monkeypatch.setattr(objective, "head_loss", lambda *given: 1.005 * head_loss.head_loss(*given))
    assert tune(model, arguments("fp32"), RAGGED).objective.head is None


def test_float16_is_checked_with_a_loss_scale():
    """Without one, these gradients would be zero on both sides, and anything would be accepted."""
    model = support.tiny_model("llama")
    with torch.no_grad():
        model.lm_head.weight *= 1e-4
    probe = probe_for(model, arguments("fp16"))
    assert probe.rounding(Trial(probe.precision))["model.layers.1.mlp.down_proj.weight"] < 0.05


def test_a_model_too_large_for_a_float32_copy_is_checked_on_a_small_one_with_adapters(monkeypatch, capsys):
    support.give_the_cpu(monkeypatch, memory=1000)
    model = get_peft_model(ill_conditioned("llama").bfloat16(), LoraConfig(task_type="CAUSAL_LM"))
    small = model_to_probe(model, device_at(torch.device("cpu")), sharded=False)
    assert len(blocks(small)) == 2
    assert parameter_count(small, trainable=True) * 3 == parameter_count(model, trainable=True) * 2
    tuning = tune(model, arguments("bf16", merge_micro_batches=1), RAGGED)
    assert tuning.objective.model is model and "fused LoRA" in tuning.labels
    assert " is off" not in capsys.readouterr().out


@pytest.mark.slow
def test_compiled_fp8_is_judged_by_its_own_rounding(capsys):
    workload = Workload(length=16, typical_length=16, steps=1)
    tuning = tune(ill_conditioned("llama"), arguments("bf16", fp8="emulate", **COMPILED), workload)
    assert {"fp8 in 21 layers", "compiled whole"} <= set(tuning.labels) and " is off" not in capsys.readouterr().out
