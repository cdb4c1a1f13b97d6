"""A graph network whose two layers pass messages in the two common ways.

Both add many edges into one node. With two or more threads, PyTorch's CPU kernels race in the first
layer, once forward and once backward. On CUDA, the second layer's kernels are the ones that use atomic adds.
"""

import torch
from torch import nn

NODES, EDGES, FEATURES = 256, 60_000, 32


class IndexedConv(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, nodes, source, target):
        messages = self.linear(nodes)[source]
        summed = torch.zeros_like(nodes).index_put((target,), messages, accumulate=True)
        return nodes + torch.tanh(summed * NODES / EDGES)


class SelectedConv(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, nodes, source, target):
        messages = self.linear(nodes).index_select(0, source)
        summed = torch.zeros_like(nodes).index_add(0, target, messages)
        return nodes + torch.tanh(summed * NODES / EDGES)


class GraphNet(nn.Module):
    def __init__(self, width=32, classes=4):
        super().__init__()
        self.embed = nn.Linear(FEATURES, width)
        self.conv1 = IndexedConv(width)
        self.conv2 = SelectedConv(width)
        self.classify = nn.Linear(width, classes)

    def forward(self, features, source, target):
        nodes = self.conv1(self.embed(features), source, target)
        return self.classify(self.conv2(nodes, source, target))


def get_inputs():
    return [torch.randn(NODES, FEATURES), torch.randint(NODES, (EDGES,)), torch.randint(NODES, (EDGES,))]
