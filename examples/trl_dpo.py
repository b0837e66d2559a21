"""A script for TRL's DPOTrainer, with two lines changed. Run it under torchrun."""

import torch
from datasets import Dataset
from trl import DPOConfig

from domino_triton import DPOTrainer, init  # in place of TRL's

init()  # All ranks form one tp group.

pairs = [
    {"prompt": "The river ran", "chosen": " high that spring.", "rejected": " dry."},
    {"prompt": "Two and two make", "chosen": " four.", "rejected": " five."},
]
trainer = DPOTrainer(
    model="distilbert/distilgpt2",
    args=DPOConfig(
        "preferred",
        max_steps=3,
        learning_rate=1e-4,
        logging_steps=1,
        bf16=torch.cuda.is_available(),
    ),
    train_dataset=Dataset.from_list(pairs),
)
trainer.train()
trainer.save_model()  # on every rank
