"""A plain torch loop. Run it with `torchrun --nproc-per-node 2 examples/plain_loop.py`."""

import torch

import domino_triton as dt

model = dt.from_config("tiny", dt.init())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
ids = torch.tensor(list(b"The river ran high that spring. " * 8)).view(4, 64)


@dt.graphed
def step(ids: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss = model(ids, labels=ids).loss
    loss.backward()
    dt.clip_grad_norm_(model, 1.0)  # torch's own would see only this rank's shard
    optimizer.step()
    return loss


losses = [step(ids).item() for _ in range(15)]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
