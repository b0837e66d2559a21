"""A gated sublayer of one's own, overlapped like the built-in ones. Run it under torchrun."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import domino_triton as dt


class SquaredGate(nn.Module):
    def __init__(self, hidden: int, width: int, mesh: DeviceMesh) -> None:
        super().__init__()
        self.gate = dt.nn.ColumnParallelLinear(hidden, width, mesh)
        self.up = dt.nn.ColumnParallelLinear(hidden, width, mesh)
        self.down = dt.nn.RowParallelLinear(width, hidden, mesh)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.gate(x).relu().square() * self.up(x))


mesh = dt.init()
torch.manual_seed(0)
sublayers = [dt.nn.Attention(64, 4, rope=10000.0), dt.nn.Custom(SquaredGate(64, 256, mesh))]
stack = dt.nn.Stack(sublayers, mesh)
optimizer = torch.optim.AdamW(stack.parameters(), lr=1e-2)
x, target = torch.randn(2, 4, 16, 64, device=mesh.device_type)

losses = []
for _ in range(20):
    optimizer.zero_grad()
    loss = F.mse_loss(stack(x), target)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
