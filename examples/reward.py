"""A reward model from preference pairs, with TRL's RewardTrainer. Run it under torchrun."""

from datasets import Dataset
from trl import RewardConfig, RewardTrainer

import domino_triton as dt


class Reward(dt.TrainerMixin, RewardTrainer):
    pass


model = dt.from_pretrained("distilbert/distilgpt2", dt.init(), num_labels=1)  # a new score head
pairs = [
    {"prompt": "The river ran", "chosen": " high that spring.", "rejected": " dry."},
    {"prompt": "Two and two make", "chosen": " four.", "rejected": " five."},
]
on_gpu = model.device.type == "cuda"
args = RewardConfig(
    "reward-model",
    max_steps=4,
    learning_rate=1e-4,
    logging_steps=1,
    bf16=on_gpu,
    use_cpu=not on_gpu,
)
trainer = Reward(model=model, args=args, train_dataset=Dataset.from_list(pairs))
trainer.train()
trainer.save_model()  # on every rank; AutoModelForSequenceClassification loads the folder
losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
