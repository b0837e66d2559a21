"""LoRA in a plain loop; peft loads what it saves.

Run it with `torchrun --nproc-per-node 2 examples/lora.py`.
"""

import torch
from peft import LoraConfig
from transformers import AutoTokenizer

import domino_triton as dt

NAME = "distilbert/distilgpt2"

model = dt.from_pretrained(NAME, dt.init())
model.add_adapter(LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
optimizer = dt.ShardedOptimizer(model, torch.optim.AdamW, lr=3e-3, clip=1.0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
ids = tokenizer("The river ran high that spring.", return_tensors="pt").input_ids

losses = []
for _ in range(8):
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
model.save_pretrained("adapter")
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
