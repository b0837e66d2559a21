"""A plain torch loop on padded batches.

Run it with `torchrun --nproc-per-node 2 examples/plain_loop.py`.
"""

import torch
from torch.nn.utils.rnn import pad_sequence

import domino_triton as dt

model = dt.from_config("tiny", dt.init())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
text = torch.tensor(list(b"The river ran high that spring. " * 4))
generator = torch.Generator().manual_seed(0)  # The ranks of a tp group need the same batches.

losses = []
for _ in range(15):
    lengths = torch.randint(8, len(text), (4,), generator=generator)
    sequences = [text[:length] for length in lengths]
    labels = pad_sequence(sequences, batch_first=True, padding_value=-100)
    loss = model(labels.clamp(min=0), attention_mask=labels >= 0, labels=labels).loss
    loss.backward()
    dt.clip_grad_norm_(model, 1.0)  # torch's own would see only this rank's shard
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
