"""A loss of one's own on the logits: label smoothing and a z-loss. Run it under torchrun."""

import torch
import torch.nn.functional as F

import domino_triton as dt

mesh = dt.init()
model = dt.from_config("tiny", mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
text = b"The river ran high that spring. " * 8
ids = torch.tensor(list(text), device=mesh.device_type).view(4, 64)

losses = []
for _ in range(25):
    optimizer.zero_grad()
    logits = model(ids).logits[:, :-1].flatten(0, 1)
    loss = F.cross_entropy(logits, ids[:, 1:].flatten(), label_smoothing=0.1)
    loss = loss + 1e-4 * logits.logsumexp(-1).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
