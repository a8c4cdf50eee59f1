"""The head's loss in chunks, in tiles and in its kernel, against torch's cross-entropy."""

import dataclasses
import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F

from hf_clm.speed.head_loss import Head, head_loss, head_scores
from hf_clm.speed.speed_ups import head_in_tiles
from hf_clm.speed.speed_ups.head_kernel import KernelHead
from hf_clm.system.device import device_at
from tests import support

CPU = device_at(torch.device("cpu"))
HEADS = [Head(CPU, chunk=7), Head(CPU, scale=0.3, chunk=64), Head(CPU, scale=2.0, cap=5.0, chunk=7)]


def check(head, device="cpu", spread=1.0, tolerance=1e-5):
    torch.manual_seed(0)
    hidden = torch.randn(20, 16, device=device).mul_(spread).requires_grad_()
    weight = torch.randn(131, 16, device=device).mul_(spread).requires_grad_()
    bias = torch.randn(131, device=device).mul_(spread).requires_grad_()
    targets = torch.randint(131, (20,), device=device)
    targets[::5] = -100
    logits = F.linear(hidden, weight, bias).double() * head.scale
    if head.cap:
        logits = head.cap * torch.tanh(logits / head.cap)
    wanted = F.cross_entropy(logits, targets, reduction="none")
    found = head_loss(hidden, weight, bias, targets, head)
    assert found.item() == pytest.approx(wanted.sum().item(), rel=tolerance)
    found_gradients = torch.autograd.grad(3 * found, (hidden, weight, bias))
    wanted_gradients = torch.autograd.grad(3 * wanted.sum(), (hidden, weight, bias))
    for ours, theirs in zip(found_gradients, wanted_gradients, strict=True):
        assert (ours - theirs).norm() <= 10 * tolerance * theirs.norm()
    losses, likeliest = head_scores(hidden, weight, bias, targets, head)
    assert (losses - wanted).norm() <= tolerance * wanted.norm()
    if head.dtype is None:
        assert torch.equal(likeliest, F.linear(hidden, weight, bias).argmax(1))


@pytest.mark.parametrize("head", HEADS)
def test_it_equals_cross_entropy(head):
    check(head)


def test_a_target_whose_probability_underflows():
    check(Head(CPU), spread=10.0)


@pytest.mark.parametrize(("scale", "chunk", "spread"), [(1.0, 7, 1.0), (0.3, 64, 1.0), (1.0, None, 10.0)])
def test_tiles_of_the_vocabulary(scale, chunk, spread, monkeypatch):
    monkeypatch.setattr(head_in_tiles, "_TILE_COLUMNS", 50)
    check(head_in_tiles.TiledHead(CPU, scale, chunk=chunk), spread=spread)


@pytest.mark.parametrize("kind", [Head, head_in_tiles.TiledHead])
def test_a_frozen_head_skips_the_matmul_for_its_gradient(kind):
    def products(trained):
        hidden = torch.randn(20, 16, requires_grad=True)
        weight = torch.randn(131, 16, requires_grad=trained)
        with torch.profiler.profile() as profiler:
            head_loss(hidden, weight, None, torch.zeros(20, dtype=torch.long), kind(CPU)).backward()
        return sum(event.name in ("aten::mm", "aten::addmm_") for event in profiler.events())

    assert (products(trained=False), products(trained=True)) == (2, 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    check(Head(CPU, dtype=dtype, chunk=8), spread=0.5, tolerance=torch.finfo(dtype).eps / 2)


def test_float16_gradients_survive_a_loss_scale():
    hidden = torch.randn(64, 16, requires_grad=True)
    weight = torch.randn(131, 16, requires_grad=True)
    loss = head_loss(hidden, weight, None, torch.zeros(64, dtype=torch.long), Head(CPU, dtype=torch.float16))
    (loss * 65536).backward()
    assert weight.grad.isfinite().all() and weight.grad.abs().max() > torch.finfo(torch.float16).max


def check_kernel(device):
    gpu = dataclasses.replace(device_at(torch.device(device)), is_cpu=False)
    for head in HEADS:
        check(KernelHead(gpu, head.scale, head.cap, chunk=head.chunk), device)
    check(KernelHead(gpu), device, spread=10.0)
    check(KernelHead(gpu, dtype=torch.float16), device, spread=0.5, tolerance=1e-3)
    from hf_clm.speed.triton_cross_entropy import cross_entropy

    # These rows span several of the kernel's blocks, and end in padding.
    logits = torch.randn(3, 20096, device=device)
    targets = torch.tensor([0, 9000, 19999], device=device)
    wanted = F.cross_entropy(logits[:, :20000], targets, reduction="none")
    found = cross_entropy(logits, targets, vocabulary=20000, scale=1.0, cap=None, gradient=True)
    torch.testing.assert_close(found, wanted)
    assert logits.sum(1).abs().max() < 1e-5 and not logits[:, 20000:].any()


needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton")


@needs_triton
@pytest.mark.slow
def test_the_kernel_in_tritons_interpreter():
    source = "from tests.speed.test_head_loss import check_kernel; check_kernel('cpu')"
    support.finish([sys.executable, "-c", source], TRITON_INTERPRET="1")


@pytest.mark.slow_after_first
@needs_triton
@pytest.mark.parametrize(
    ("capability", "dtype", "capped"),
    [(75, "fp16", False), (80, "fp32", False), (90, "bf16", False), (90, "bf16", True)],
)
def test_the_kernel_compiles_for_a_t4_an_a100_and_an_h100(capability, dtype, capped, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from hf_clm.speed.triton_cross_entropy import _kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"VOCABULARY": 50257, "WIDTH": 50304, "CAPPED": capped, "GRADIENT": True, "BLOCK": 8192}
    types = {"logits": f"*{dtype}", "targets": "*i64", "losses": "*fp32", "scale": "fp32", "cap": "fp32"}
    source = ASTSource(_kernel, {**types, **dict.fromkeys(constants, "constexpr")}, constants)
    assert triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 16}).asm["cubin"]


@pytest.mark.gpu
def test_the_kernel_on_a_gpu():
    check_kernel("cuda")
