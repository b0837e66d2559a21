"""Runs one job twice: with a stock trainer in this process, and with ours on real ranks."""

import datasets
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.reference import VOCABULARY, assert_same_tensors

TIMES = ("runtime", "per_second", "preparation_time")
datasets.disable_progress_bars()


def tokenizer():
    """A token is a number, written out."""
    core = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, "1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="100", pad_token="99"
    )


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    return [
        " ".join(map(str, torch.randint(4, 99, (n,), generator=generator).tolist())) + " "
        for n in lengths
    ]


def settings(folder, dp=1, **changes):
    """Four sequences a micro-batch, over all replicas."""
    common = {
        "output_dir": str(folder),
        "per_device_train_batch_size": 4 // dp,
        "per_device_eval_batch_size": 4 // dp,
    }
    common |= {
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    common |= {
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.7,
    }
    common |= {
        "lr_scheduler_type": "cosine",
        "warmup_steps": 1,
        "save_strategy": "no",
        "dataloader_pin_memory": False,
    }
    return common | {"bf16": False} | changes


def finish(trainer, **options):
    """Its log, less the times. The model goes to the output folder."""
    trainer.train(**options)
    trainer.save_model()
    return [
        {k: v for k, v in line.items() if not k.endswith(TIMES)}
        for line in trainer.state.log_history
    ]


def assert_same_logs(got, want, but=(), tolerance=2e-4):
    assert len(got) == len(want) > 2
    for ours, theirs in zip(got, want, strict=True):
        ours, theirs = ({k: v for k, v in line.items() if k not in but} for line in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10), (ours, theirs)


def assert_same_files(got, want, tolerance=2e-4):
    (name,) = (path.name for path in want.glob("*.safetensors"))
    assert_same_tensors(load_file(got / name), load_file(want / name), tolerance)
