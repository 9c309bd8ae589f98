"""Small generated networks for commands.py. The timed commands import this file, so its own imports are light."""

import torch
from torch import nn

WIDTH = 96


def build_network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, 1))


def build_other_network():
    return build_network(seed=1)
