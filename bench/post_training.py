"""LoRA beside peft, and DPO beside TRL, on one GPU with nothing emulated.

All arms train one adapter on a bf16 base.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import domino_triton as dt
from bench.harness import Bench, Call
from bench.training import attention_kinds, beside, peer_step, tokens_for
from bench.workloads import Shape

ADAPTER = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
DOCUMENTS = (1, 4, 2, 6, 3)  # sixteenths of a packed sequence
BETA = 0.1
LORA_SHAPE = Shape("llama3.2-1b", 16, 2, 2048)
DPO_SHAPE = Shape("llama3.2-1b", 16, 8, 2048)
Results = tuple[dict[str, Any], dict[str, float]]  # the details, and the headline


def adapted(bench: Bench, shape: Shape, recompute: str | None = None) -> Any:
    """Returns a model without graphs: the allocator's peak would miss a replay's activations."""
    model = dt.from_config(
        shape.config,
        bench.alone,
        dtype=bench.dtype,
        recompute=recompute,
        graphs=False,
    )
    model.add_adapter(ADAPTER)
    return model


def _base(bench: Bench, shape: Shape, attention: str = "sdpa") -> Any:
    from transformers import AutoModelForCausalLM

    options = {"attn_implementation": attention, "dtype": bench.dtype}
    with bench.device:
        return AutoModelForCausalLM.from_config(shape.config, **options).train()


def _peft_step(
    bench: Bench,
    shape: Shape,
    batch: dict[str, Tensor],
    attention: str,
    compiled: bool,
) -> Callable:
    import peft

    model = peft.get_peft_model(_base(bench, shape, attention), peft.LoraConfig(**ADAPTER))
    return peer_step(bench, model, batch, compiled)


def document_lengths(shape: Shape) -> list[int]:
    """Those of one packed sequence."""
    return [sixteenths * shape.seq // 16 for sixteenths in DOCUMENTS]


def packed_batch(bench: Bench, shape: Shape) -> dict[str, Tensor]:
    ids = tokens_for(bench, shape, 1)
    positions = torch.cat([torch.arange(length) for length in document_lengths(shape)])
    positions = positions.to(bench.device).repeat(shape.batch, 1)
    return {
        "input_ids": ids,
        "position_ids": positions,
        "labels": ids.masked_fill(positions == 0, -100),
    }


def lora_step(model: Any, batch: dict[str, Tensor]) -> Call:
    optimizer = dt.ShardedOptimizer(model, lr=1e-5, clip=1.0)

    def step() -> None:
        model(**batch, keep_logits=True).loss.backward()
        optimizer.step()

    return step


def lora(bench: Bench, shape: Shape) -> Results:
    """Times whole steps on packed sequences. The fastest form of the peer counts."""
    batch = packed_batch(bench, shape)
    step = lora_step(adapted(bench, shape), batch)
    peers = {}
    for attention in attention_kinds(bench):
        build = partial(_peft_step, bench, shape, batch, attention)
        peers[f"peft, {attention}"] = partial(build, compiled=False)
        if bench.gpu:
            peers[f"peft, {attention}, compiled"] = partial(build, compiled=True)
    details, speed = beside(bench, bench.captured(step), peers)
    return {"shape": str(shape), **details}, {"lora.over_peft": speed}


def completion_mask(bench: Bench, shape: Shape) -> Tensor:
    in_completion = torch.arange(shape.seq, device=bench.device) >= shape.seq // 4
    return in_completion.long().repeat(shape.batch, 1)


def dpo_step(model: Any, ids: Tensor, labels: Tensor) -> Call:
    optimizer = dt.ShardedOptimizer(model, lr=1e-5, clip=1.0)

    def step() -> None:
        with model.disable_adapter():
            reference = model(ids, labels=labels).token_logprobs.sum(1)
        chosen, rejected = (model(ids, labels=labels).token_logprobs.sum(1) - reference).chunk(2)
        (-F.logsigmoid(BETA * (chosen - rejected)).mean()).backward()
        optimizer.step()

    return step


def _our_dpo_peak(bench: Bench, shape: Shape, ids: Tensor, completion: Tensor) -> float | None:
    model = adapted(bench, shape, "sublayers")
    labels = ids.masked_fill(completion == 0, -100)
    weights = bench.allocated_gib()
    step = dpo_step(model, ids, labels)
    step()  # It tunes, on layers of its own.
    return bench.peak_gib(step, weights)


def _trl_dpo_peak(bench: Bench, shape: Shape, ids: Tensor, completion: Tensor) -> float | None:
    import datasets
    import peft
    import trl
    from transformers import ByT5Tokenizer

    batch = {
        "input_ids": ids.cpu(),
        "attention_mask": torch.ones(ids.shape).long(),
        "completion_mask": completion.cpu(),
    }
    unread = datasets.Dataset.from_dict(
        {name: ["text"] * 2 for name in ("prompt", "chosen", "rejected")},
    )
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "max_steps": 2,
            "per_device_train_batch_size": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        args = trl.DPOConfig(folder, beta=BETA, bf16=bench.gpu, use_cpu=not bench.gpu, **options)
        args._n_gpu = min(args.n_gpu, 1)
        trainer = trl.DPOTrainer(
            _base(bench, shape),
            args=args,
            data_collator=lambda samples: dict(batch),
            train_dataset=unread,
            processing_class=ByT5Tokenizer(),
            peft_config=peft.LoraConfig(**ADAPTER),
        )
        weights = bench.allocated_gib()
        trainer.train()
        return bench.peak_gib(trainer.train, weights)


def dpo(bench: Bench, shape: Shape) -> Results:
    """Measures a step's peak memory above the weights.

    TRL has its defaults, checkpointing among them, so we recompute too.
    """
    completion = completion_mask(bench, shape)
    peaks = {}
    for name, measure in ("ours", _our_dpo_peak), ("trl", _trl_dpo_peak):
        peaks[name] = measure(bench, shape, tokens_for(bench, shape, 1), completion)
        bench.forget_arms()
    headline = {}
    if peaks["ours"] and peaks["trl"]:
        headline["dpo.memory_of_trl"] = peaks["ours"] / peaks["trl"]
    return {"shape": str(shape), "link": "none needed", "peak_gib": peaks}, headline
