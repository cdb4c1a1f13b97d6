"""A parameter keeps its name only for as long as its module holds it."""

import torch
from torch import nn

from detaudit.record.watch.names import Names


def named(names, leaves):
    return [name for name, _ in names.by_leaf(leaves, leaves)]


def test_names_follow_parameters_that_move_or_lose_their_model():
    model = nn.Linear(1, 1)
    names = Names()
    names.name_model(model)
    weight, bias = model.parameters()
    for _ in range(2):
        assert named(names, [weight, bias]) == ["bias", "weight"]
    model.weight, model.bias = bias, weight
    assert named(names, [weight]) == ["bias"]
    assert named(names, [torch.zeros(1), bias]) == ["#0", "weight"]
    assert named(names, []) == []
    del model
    assert named(names, [weight, bias]) == ["#0", "#1"]
