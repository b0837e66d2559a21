"""A script for TRL's GRPOTrainer, with two lines changed. Run it under torchrun."""

import torch
from datasets import Dataset
from trl import GRPOConfig

from domino_triton import GRPOTrainer, init  # in place of TRL's

init()  # All ranks form one tp group.


def spaces(completions, **others):
    """Rewards whole, short words."""
    return [text.count(" ") / max(len(text), 1) for text in completions]


openings = [{"prompt": "The river ran"}, {"prompt": "That spring we"}]
trainer = GRPOTrainer(
    model="distilbert/distilgpt2",
    reward_funcs=spaces,
    args=GRPOConfig(
        "rewarded",
        max_steps=5,
        learning_rate=3e-4,
        per_device_train_batch_size=16,
        max_completion_length=4,
        logging_steps=1,
        bf16=torch.cuda.is_available(),
    ),
    train_dataset=Dataset.from_list(openings),
)
trainer.train()
trainer.save_model()  # on every rank
