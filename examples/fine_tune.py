"""Fine-tunes distilgpt2, exports it, and generates with transformers. Run it under torchrun."""

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, pipeline

import domino_triton as dt

NAME = "distilbert/distilgpt2"
OUT = "fine-tuned"

model = dt.from_pretrained(NAME, dt.init(), attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
optimizer = dt.ShardedOptimizer(model, torch.optim.AdamW, lr=2e-4, clip=1.0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
ids = tokenizer("The river ran high that spring.", return_tensors="pt").input_ids

losses = []
for _ in range(8):
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
model.save_pretrained(OUT)

if dist.get_rank() == 0:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    generate = pipeline("text-generation", OUT)
    (result,) = generate("The river", max_new_tokens=5, do_sample=False)
    print(result["generated_text"])
