import copy
import pickle

import torch
from torch import nn

from hf_clm.speed.module_lists import listed_once
from hf_clm.system import internals


def layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Dropout(), nn.Linear(2, 2)))


def modes(model):
    return {module.training for module in model.modules()}


def backward(model):
    model(torch.ones(2)).sum().backward()


def has_gradients(model):
    return any(parameter.grad is not None for parameter in model.parameters())


def test_later_steps_walk_no_modules(monkeypatch):
    model = layers()
    with listed_once(model, lambda: None):
        model.train()
        model.zero_grad()
        backward(model)
        with monkeypatch.context() as patch:
            patch.delattr(nn.Module, "named_modules")
            patch.delattr(nn.Module, "named_children")
            assert model.train() is model
            model.zero_grad()
        assert not has_gradients(model)
    assert not {"train", "zero_grad"} & vars(model).keys()


def test_a_part_that_was_put_in_another_mode_is_put_back():
    model = layers()
    with listed_once(model, lambda: None):
        model.train()
        model[1][0].eval()
        assert modes(model.train()) == {True}
        assert modes(model.eval()) == {False}


def test_parameters_that_the_optimizer_gains_during_the_run_are_zeroed():
    model = layers()
    optimizer = torch.optim.SGD(model.parameters())
    with listed_once(model, lambda: optimizer):
        model.train()
        model.append(nn.Linear(2, 2))
        optimizer.add_param_group({"params": model[-1].parameters()})
        backward(model)
        model.zero_grad()
        assert not has_gradients(model)
        assert modes(model.eval()) == {False}


def test_gradients_can_be_zeroed_in_place():
    model = layers()
    with listed_once(model, lambda: None):
        backward(model)
        model.zero_grad(set_to_none=False)
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_a_copy_leaves_the_original_alone():
    model = layers()
    with listed_once(model, lambda: None):
        model.train()
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), internals.bare_copy(model)):
            assert modes(twin.eval()) == {False}
            assert modes(model) == {True}
