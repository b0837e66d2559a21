"""One GRPO update on given completions, after which a rollout engine gets the new weights.

Run it under torchrun.
"""

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import domino_triton as dt

NAME = "distilbert/distilgpt2"
PROMPT = "Two and two make"
# One group of completions.
REWARDS = {" four.": 1.0, " five.": 0.0, " a pair of pairs.": 0.5, " three.": 0.0}
TEMPERATURE = 0.8
CLIP = 0.2
KL = 0.04
ENTROPY = 0.001

model = dt.from_pretrained(NAME, dt.init()).eval()
model.add_adapter(LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
optimizer = dt.ShardedOptimizer(model, torch.optim.AdamW, lr=1e-4, clip=1.0)

tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
encoded = tokenizer([PROMPT + text for text in REWARDS], padding=True, return_tensors="pt")
ids = encoded.input_ids.to(model.device)
mask = encoded.attention_mask.to(model.device)
labels = ids.masked_fill(mask == 0, -100)
labels[:, : len(tokenizer.encode(PROMPT))] = -100
batch = {"input_ids": ids, "attention_mask": mask, "labels": labels, "temperature": TEMPERATURE}
rewards = torch.tensor(list(REWARDS.values()), device=model.device)
advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

with model.disable_adapter():
    reference = model(**batch).token_logprobs
out = model(**batch)
old = out.token_logprobs.detach()  # those of the policy that made the completions
ratio = (out.token_logprobs - old).exp()
clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
gain = torch.minimum(ratio * advantages[:, None], clipped * advantages[:, None])
gap = reference - out.token_logprobs
per_token = KL * (gap.exp() - gap - 1) - gain - ENTROPY * out.token_entropy
per_token[labels != -100].mean().backward()
optimizer.step()

# transformers stands in for the engine. Each tensor arrives whole on the device, with the adapter
# merged in.
engine = AutoModelForCausalLM.from_pretrained(NAME).to(model.device)
with torch.no_grad():
    for name, tensor in model.stream_weights():
        engine.get_parameter(name).copy_(tensor)
    new = model(**batch).token_logprobs
print("changes of log-probability:", dict(zip(REWARDS, (new - old).sum(1).tolist(), strict=True)))
