"""Train a small network on a table, then ask how each of its layers holds the label."""

import torch
from torch import nn

import shapeprobe as sp

torch.manual_seed(0)
x = torch.randn(3000, 8)
inside = x[:, :2].norm(dim=1) < 1.2
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimiser = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(300):
    optimiser.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], inside.float()).backward()
    optimiser.step()

findings = sp.audit(model, {"inside": inside}, inputs=x)
findings.save("out/network")
findings.show()
