"""A script for TRL's SFTTrainer, with two lines changed. Run it under torchrun."""

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig

from domino_triton import SFTTrainer, init  # in place of TRL's

init()  # All ranks form one tp group.

samples = [{"prompt": "The river ran", "completion": " high that spring."}]
trainer = SFTTrainer(
    model="distilbert/distilgpt2",
    args=SFTConfig(
        "tuned",
        max_steps=6,
        learning_rate=5e-3,
        logging_steps=1,
        bf16=torch.cuda.is_available(),
    ),
    train_dataset=Dataset.from_list(samples),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
)
trainer.model.print_trainable_parameters()
trainer.train()
trainer.save_model()  # on every rank
