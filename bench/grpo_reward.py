"""Trains a small model by GRPO at tp=2, and measures its reward on prompts that it has not seen.

It runs on real ranks, on a CPU too, and writes grpo.json. The question is which of two numbers is
larger. A completion's reward is 1 if its first number is that one, and otherwise 0.

The held-out prompts are made of other pairs of numbers than those for training. Each is sampled
once before the training and once after it. The standard errors are over those prompts, so they do
not cover the choice of the training's seed.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import argparse
import itertools
import random
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch

import domino_triton as dt
from bench import results_file
from bench.harness import record
from domino_triton.cli.launch import launch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Question: Which is larger, {} or {}?\nAnswer:"
TP = 2
GENERATIONS = 8
PROMPTS_A_STEP = 6
NEW_TOKENS = 4
EVALUATION_BATCH = 100
Row = dict[str, Any]


def questions(count: int, held_out: int) -> tuple[list[Row], list[Row]]:
    """Returns rows for training, and held-out ones. No pair of numbers comes twice."""
    generator = random.Random(0)
    pairs = list(itertools.combinations(range(10, 100), 2))
    rows = []
    for smaller, larger in generator.sample(pairs, held_out + count):
        shown = generator.sample([smaller, larger], 2)
        rows.append({"prompt": QUESTION.format(*shown), "smaller": smaller, "larger": larger})
    return rows[held_out:], rows[:held_out]


def _begins_with(numbers: Sequence[int], completions: Sequence[str]) -> list[float]:
    firsts = [re.findall(r"\d+", text)[:1] for text in completions]
    return [float(first == [str(n)]) for first, n in zip(firsts, numbers, strict=True)]


def is_right(completions: list[str], larger: list[int], **others: Any) -> list[float]:
    return _begins_with(larger, completions)


def sample(model: Any, tokenizer: Any, rows: list[Row]) -> list[str]:
    """Returns a completion of each prompt, sampled as in training."""
    completions = []
    for start in range(0, len(rows), EVALUATION_BATCH):
        texts = [row["prompt"] for row in rows[start : start + EVALUATION_BATCH]]
        batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        ids = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS)
        new = ids[:, batch.input_ids.shape[1] :]
        completions += tokenizer.batch_decode(new, skip_special_tokens=True)
    return completions


def _mean_and_error(values: Sequence[float]) -> dict[str, float]:
    error = statistics.stdev(values) / len(values) ** 0.5
    return {"mean": statistics.fmean(values), "standard_error": error}


def summary(rows: list[Row], before: list[str], after: list[str]) -> dict[str, Any]:
    """`other_number` is how often the answer is the smaller one, as half of all guesses are."""
    larger = [row["larger"] for row in rows]
    smaller = [row["smaller"] for row in rows]
    found: dict[str, Any] = {}
    for name, completions in ("before", before), ("after", after):
        found[name] = _mean_and_error(is_right(completions, larger))
        found[name]["other_number"] = statistics.fmean(_begins_with(smaller, completions))
    pairs = zip(is_right(before, larger), is_right(after, larger), strict=True)
    found["gain"] = _mean_and_error([new - old for old, new in pairs])
    return found


def train(given: argparse.Namespace) -> None:
    """Runs on each rank."""
    from datasets import Dataset
    from trl import GRPOConfig

    began = time.monotonic()
    commit = results_file.commit()
    mesh = dt.init(TP, share_gpu=True)
    on_gpu = mesh.device_type == "cuda"
    training, held_out = questions(given.steps * PROMPTS_A_STEP, given.held_out)
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            folder,
            max_steps=given.steps,
            learning_rate=given.lr,
            per_device_train_batch_size=PROMPTS_A_STEP * GENERATIONS,
            num_generations=GENERATIONS,
            max_completion_length=NEW_TOKENS,
            activation_checkpointing=False,
            seed=given.seed,
            bf16=on_gpu,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = dt.GRPOTrainer(given.model, is_right, args, Dataset.from_list(training))
        before = sample(trainer.model, trainer.processing_class, held_out)
        trainer.train()
        after = sample(trainer.model, trainer.processing_class, held_out)

    if mesh.get_rank() == 0:
        logs = trainer.state.log_history
        run = summary(held_out, before, after) | {
            "training_rewards": [round(line["reward"], 3) for line in logs if "reward" in line],
            "model": given.model,
            "tp": TP,
            "steps": given.steps,
            "completions_a_step": PROMPTS_A_STEP * GENERATIONS,
            "lr": given.lr,
            "held_out": given.held_out,
            "seconds": time.monotonic() - began,
            "card": torch.cuda.get_device_name() if on_gpu else "cpu",
            "commit": commit,
        }
        path = given.out / "grpo.json"
        record(path, {"runs": {f"seed {given.seed}": run}})
        gains = [each["gain"]["mean"] for each in results_file.read(path)["runs"].values()]
        record(path, {"headline": {"grpo.held_out_gain": statistics.fmean(gains)}})


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--model", default=MODEL, help="a folder or a name on the hub")
    options.add_argument("--steps", type=int, default=20)
    options.add_argument("--lr", type=float, default=2e-5)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--held-out", type=int, default=200, help="how many prompts")
    options.add_argument("--out", type=Path, default=results_file.RESULTS)
    given = options.parse_args()
    if launch(train, [given], TP):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
