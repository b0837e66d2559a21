"""GRPO in a plain loop: the model that is trained also generates. Run it under torchrun."""

import torch
import torch.nn.functional as F
from peft import LoraConfig
from transformers import AutoTokenizer

import domino_triton as dt

NAME = "distilbert/distilgpt2"
PROMPT = "The river ran"
GROUP = 16
TEMPERATURE = 0.8
KL = 0.04


def reward_of(text):
    """Rewards whole, short words. All ranks of a tp group must find the same rewards."""
    return text.count(" ") / max(len(text), 1)


torch.manual_seed(0)
model = dt.from_pretrained(NAME, dt.init())
model.eval()  # With dropout, it would not be the policy that made the completions.
model.add_adapter(LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
optimizer = dt.ShardedOptimizer(model, torch.optim.AdamW, lr=2e-3, clip=1.0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer(PROMPT, return_tensors="pt")
width = prompt.input_ids.shape[1]

mean_rewards = []
for _ in range(6):
    sampled = model.generate(
        **prompt,
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        max_new_tokens=4,
        num_return_sequences=GROUP,
        return_dict_in_generate=True,
    )
    ids = sampled.sequences
    texts = tokenizer.batch_decode(ids[:, width:], skip_special_tokens=True)
    rewards = torch.tensor([reward_of(text) for text in texts], device=model.device)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    mean_rewards.append(rewards.mean().item())

    is_new = F.pad(sampled.completion_mask, (width, 0), value=False)
    batch = {
        "input_ids": ids,
        "attention_mask": F.pad(sampled.completion_mask, (width, 0), value=True),
        "labels": ids.masked_fill(~is_new, -100),
        "temperature": TEMPERATURE,
    }
    with model.disable_adapter():
        reference = model(**batch).token_logprobs
    policy = model(**batch).token_logprobs
    gap = reference - policy
    # One update for each generation, so the ratio to the old policy is 1 and needs no clipping.
    per_token = KL * (gap.exp() - gap - 1) - advantages[:, None] * policy
    per_token[is_new].mean().backward()
    optimizer.step()
print(f"reward {mean_rewards[0]:.2f} -> {mean_rewards[-1]:.2f}")
