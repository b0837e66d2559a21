"""DPO in a plain loop, whose reference is the same model with its adapter switched off.

Run it under torchrun.
"""

import torch
import torch.nn.functional as F
from peft import LoraConfig
from transformers import AutoTokenizer

import domino_triton as dt

NAME = "distilbert/distilgpt2"
BETA = 0.1
PROMPT = "The river ran"
CHOSEN = " high that spring."
REJECTED = " dry."

model = dt.from_pretrained(NAME, dt.init())
model.eval()  # Dropout would give the two passes different masks.
model.add_adapter(LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
optimizer = dt.ShardedOptimizer(model, torch.optim.AdamW, lr=1e-3, clip=1.0)

tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
encoded = tokenizer([PROMPT + CHOSEN, PROMPT + REJECTED], padding=True, return_tensors="pt")
ids = encoded.input_ids
mask = encoded.attention_mask
labels = ids.masked_fill(mask == 0, -100)
labels[:, : len(tokenizer.encode(PROMPT))] = -100

losses = []
for _ in range(4):
    with model.disable_adapter():
        reference = model(ids, mask, labels=labels).token_logprobs.sum(1)
    policy = model(ids, mask, labels=labels).token_logprobs.sum(1)
    chosen, rejected = (policy - reference).chunk(2)
    loss = -F.logsigmoid(BETA * (chosen - rejected)).mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
