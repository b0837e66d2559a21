"""A nanoGPT-sized model of one's own around `dt.nn.Stack`. Run it under torchrun."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import domino_triton as dt


class GPT(nn.Module):
    def __init__(
        self,
        mesh: DeviceMesh,
        hidden: int = 384,
        layers: int = 6,
        heads: int = 6,
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, hidden)
        self.positions = nn.Embedding(256, hidden)
        sublayers = []
        for _ in range(layers):
            sublayers.append(dt.nn.Attention(hidden, heads, norm="layer"))
            sublayers.append(dt.nn.MLP(hidden, norm="layer"))
        self.stack = dt.nn.Stack(sublayers, mesh)
        self.norm = nn.LayerNorm(hidden)
        self.head = nn.Linear(hidden, 256)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return self.head(self.norm(self.stack(x)))


mesh = dt.init()
torch.manual_seed(0)  # The parts outside the stack must start out the same on every tp rank.
model = GPT(mesh).to(mesh.device_type)
optimizer = dt.ShardedOptimizer(model, torch.optim.AdamW, lr=1e-3, clip=1.0)
text = b"The river ran high that spring. " * 2
ids = torch.tensor(list(text), device=mesh.device_type).view(2, 32)

losses = []
for _ in range(8):
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()  # It clears the gradients too.
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
