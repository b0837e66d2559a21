"""TRL's SFTTrainer with an adapter. Run it under torchrun."""

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import domino_triton as dt


class Supervised(dt.TrainerMixin, SFTTrainer):
    pass


model = dt.from_pretrained("distilbert/distilgpt2", dt.init())
samples = [{"prompt": "The river ran", "completion": " high that spring."}]
on_gpu = model.device.type == "cuda"
trainer = Supervised(
    model=model,
    args=SFTConfig(
        "tuned",
        max_steps=6,
        learning_rate=5e-3,
        logging_steps=1,
        per_device_train_batch_size=1,
        bf16=on_gpu,
        use_cpu=not on_gpu,
    ),
    train_dataset=Dataset.from_list(samples),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
)
trainer.train()
trainer.save_model()  # on every rank
losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
