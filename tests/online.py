"""What the tests of GRPO and RLOO share: tiny models in folders, prompts and rewards."""

import random
from contextlib import contextmanager
from unittest.mock import patch

import datasets
import torch
import transformers

from tests.reference import EAGER, config_of, reference_model
from tests.trainers import settings, texts, tokenizer

STOPS = list(range(88, 101))  # So many that completions differ in length.
TIMED = ["total_flos", "step_time"]


def save_policy(folder, family="llama", **changes):
    model = reference_model(family, **{"num_hidden_layers": 1} | changes)
    model.generation_config.eos_token_id = STOPS
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def save_judges(folder):
    """Saves a reward model of a family that we have, and one that only transformers has."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    common = {"num_hidden_layers": 1, "num_labels": 1, "initializer_range": 0.2}
    configs = {
        "judge": config_of("qwen3", **common),
        "bert": transformers.BertConfig(vocab_size=101, **sizes, **common),
    }
    for name, config in configs.items():
        model = transformers.AutoModelForSequenceClassification.from_config(config, **EAGER)
        model.save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)


def prompts(count, seed=0):
    columns = {"prompt": texts(count, seed), "target": [20 + 7 * n % 50 for n in range(count)]}
    return datasets.Dataset.from_dict(columns)


def nearness(completion_ids, target, trainer_state, log_metric, **others):
    """It also seeds the shuffle that follows, which decides the rows of an off-policy step."""
    torch.manual_seed(trainer_state.global_step)
    for ids in completion_ids:
        log_metric("first_token", ids[0])
    return [-abs(ids[0] - want) / 50 for ids, want in zip(completion_ids, target, strict=True)]


async def shortness(completion_ids, **others):
    return [None if len(ids) == 2 else -len(ids) / 6 for ids in completion_ids]


def online_settings(folder, dp=1, **changes):
    common = {"num_generations": 4, "max_completion_length": 6, "max_steps": 3}
    common |= {"learning_rate": 3e-3, "pad_to_multiple_of": None}
    return settings(folder, dp, **common | changes)


# A random environment with a tool.

TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {{ m.tool_calls | tojson if m.tool_calls }} 2 "
    "{% endfor %}"
)


def _parse(tokenizer, ids, **others):
    """Takes a turn that begins with an even token for a call of the tool."""
    call = {"type": "function", "function": {"name": "roll", "arguments": {}}}
    return {"role": "assistant", "content": ""} | ({} if ids[0] % 2 else {"tool_calls": [call]})


class Dice:
    rolls = 0

    def reset(self, **row):
        self.total = 0
        return f" {random.SystemRandom().randrange(10, 80)}"

    def roll(self) -> int:
        """Rolls a die."""
        Dice.rolls += 1
        self.total += random.SystemRandom().randrange(10, 80)
        return self.total % 80

    def get_reward(self):
        return self.total / 80


@contextmanager
def dice_game():
    """Yields the trainer's arguments, and those of its config."""
    chatting = tokenizer()
    chatting.chat_template = TEMPLATE
    chatting.response_template = {}
    chats = [[{"role": "user", "content": text}] for text in texts(4, 0)]
    inputs = {"train_dataset": datasets.Dataset.from_dict({"prompt": chats})}
    inputs |= {"processing_class": chatting, "environment_factory": Dice}
    changes = {"max_steps": 2, "max_completion_length": 20, "max_tool_calling_iterations": 2}
    with patch("trl.trainer.grpo_trainer.parse_response", _parse):
        yield inputs, changes
