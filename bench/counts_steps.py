"""The steps whose work is counted: our arm of each benchmark, from that benchmark's own builder."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import domino_triton as dt
from bench import (
    families,
    less_memory,
    models,
    pcie,
    post_training,
    qlora,
    qwen3_5,
    ragged,
    rollouts,
)
from bench.counts_least import Inference, Least, Recipe, Tokens, least_of_inference, least_of_step
from bench.harness import NVLS, Bench, Call
from bench.post_training import ADAPTER
from bench.training import Ours, full_depth, tokens_for
from bench.workloads import SHAPES, Layers, Shape

IGNORED = -100
PLAIN_WARM_UP = 5  # steps, after which a plain loop of one shape has captured all that it will
ADAMW_ON_MASTERS = 12  # bytes of state for each parameter
ADAMW_IN_BF16 = 4
MUON_ON_MASTERS = 8
ONE_GPU = Shape("llama3.2-1b", 16, 2, 2048)
WHOLE_8B = full_depth(SHAPES["llama3-8b"])


class Step(NamedTuple):
    take: Call
    micro_batches: Sequence[Tokens]
    inference: Sequence[Inference] = ()

    @property
    def tokens(self) -> Sequence[Tokens]:
        """Those that it trains on, if there are any."""
        return self.micro_batches or [call.tokens for call in self.inference]


class Run(NamedTuple):
    """A model, the calls that bring it to a steady state, and the steps to count after them."""

    model: nn.Module
    recipe: Recipe
    warm_up: Sequence[Call]
    steps: Sequence[Step]

    def least_of(self, step: Step, tp: int, dp: int) -> Least:
        parts = [least_of_inference(self.model, call) for call in step.inference]
        if step.micro_batches:
            parts.append(least_of_step(self.model, step.micro_batches, self.recipe, tp, dp))
        return reduce(Least.then, parts)


def _repeated(bench: Bench, call: Call, graphed: bool) -> tuple[list[Call], Call]:
    """Returns the warm-up and the step. A graphed one has had its warm-up."""
    if graphed:
        return [], bench.captured(call, shared=False)
    return [call] * PLAIN_WARM_UP, call


def layers(bench: Bench, shape: Shape, graphed: bool = True, **options: Any) -> Run:
    ours = Layers(bench, shape, None, graphs=not graphed, **options)
    warm_up, take = _repeated(bench, ours, graphed)
    recipe = Recipe(recomputes=options.get("recompute") == "sublayers")
    return Run(ours.stack, recipe, warm_up, [Step(take, [Tokens([shape.seq] * shape.batch, 0)])])


def whole_step(
    bench: Bench,
    shape: Shape,
    graphed: bool = True,
    micro_batches: int = 1,
    state_bytes: int = ADAMW_ON_MASTERS,
    offloads_state: bool = False,
    **options: Any,
) -> Run:
    if offloads_state:
        options["optimizer"] = partial(dt.ShardedOptimizer, offload=True)
    ours = Ours(bench, shape, bench.ranks, **options)
    warm_up, take = _repeated(bench, partial(ours, micro_batches), graphed)
    recipe = Recipe(
        state_bytes=state_bytes,
        nf4="quantization_config" in options,
        recomputes=options.get("recompute") == "sublayers",
        shards_weights=options.get("shard_weights", False),
        offloads_activations=options.get("offload", False),
        offloads_state=offloads_state,
    )
    tokens = Tokens([shape.seq] * shape.batch, shape.batch * (shape.seq - 1))
    return Run(ours.model, recipe, warm_up, [Step(take, [tokens] * micro_batches)])


def qlora_step(bench: Bench, shape: Shape) -> Run:
    return whole_step(bench, shape, adapter=ADAPTER, quantization_config=qlora._nf4(bench))


def lora_step(bench: Bench, shape: Shape) -> Run:
    model = post_training.adapted(bench, shape)
    step = post_training.lora_step(model, post_training.packed_batch(bench, shape))
    documents = post_training.document_lengths(shape) * shape.batch
    tokens = Tokens(documents, sum(documents) - len(documents))
    take = bench.captured(step, shared=False)
    return Run(model, Recipe(state_bytes=ADAMW_ON_MASTERS), [], [Step(take, [tokens])])


def dpo_step(bench: Bench, shape: Shape) -> Run:
    model = post_training.adapted(bench, shape, "sublayers")
    ids = tokens_for(bench, shape, 1)
    completion = post_training.completion_mask(bench, shape)
    take = post_training.dpo_step(model, ids, ids.masked_fill(completion == 0, IGNORED))
    tokens = Tokens([shape.seq] * shape.batch, int(completion.cpu().sum()))
    recipe = Recipe(state_bytes=ADAMW_ON_MASTERS, recomputes=True)
    return Run(model, recipe, [take] * 2, [Step(take, [tokens], [Inference(tokens)])])


def _rollouts(work: rollouts.Work, count: int, group: int) -> Tokens:
    """`group` sequences have each prompt. A sequence's last token is only predicted."""
    prompt = work.shape.seq
    repeated = [prompt] * (count - count // group)
    return Tokens([prompt + work.new - 1] * count, count * work.new, repeated)


def generation(bench: None, shape: Shape) -> Run:
    work = replace(rollouts.FULL, shape=shape)
    model = rollouts.model_of(work, None)
    take = partial(rollouts.generator(model, work, None), work.prompts(shape.batch, seed=0))
    call = Inference(_rollouts(work, shape.batch, group=1), work.new)
    return Run(model, Recipe(), [take], [Step(take, [], [call])])


def grpo_step(bench: None, shape: Shape) -> Run:
    """The trainer's loop warms up. A step is then taken by its methods, since it cannot pause."""
    work = replace(rollouts.FULL, shape=shape)
    folder = tempfile.TemporaryDirectory()
    trainer = rollouts.grpo_trainer(work, None, work.warm_up, folder.name)
    micro_batches = shape.batch // work.micro_batch

    def warm_up() -> None:
        with folder:
            trainer.train()

    def take() -> None:
        prompts = iter(trainer.get_train_dataloader())
        batches, count = trainer.get_batch_samples(prompts, micro_batches, trainer.args.device)
        for batch in batches:
            trainer.training_step(trainer.model_wrapped, batch, count)
        trainer.optimizer.step()

    call = Inference(_rollouts(work, shape.batch, work.group), work.new)
    step = Step(take, [_rollouts(work, work.micro_batch, work.group)] * micro_batches, [call])
    return Run(trainer.model, Recipe(state_bytes=ADAMW_ON_MASTERS), [warm_up], [step])


def _tokens_of(batch: dict[str, Tensor]) -> Tokens:
    labelled = int((batch["labels"][:, 1:] != IGNORED).sum())
    return Tokens(batch["attention_mask"].sum(1).tolist(), labelled)


def ragged_loop(bench: Bench, shape: Shape) -> Run:
    """ragged.py's loop, less its own waits: for the batch's copies, and to read the loss."""
    model, clip = ragged.build(bench, shape, ragged.Arm())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def take(batch: dict[str, Tensor]) -> None:
        moved = {name: each.to(bench.device, non_blocking=True) for name, each in batch.items()}
        model(**moved).loss.backward()
        clip(1.0)
        optimizer.step()
        optimizer.zero_grad()

    batches = ragged.batches(shape, ragged.WINDOW * ragged.WINDOWS, flattened=False)
    steps = [Step(partial(take, batch), [_tokens_of(batch)]) for batch, _ in batches]
    warm_up = [step.take for step in steps[: ragged.WINDOW]]
    return Run(model, Recipe(state_bytes=ADAMW_IN_BF16), warm_up, steps[ragged.WINDOW :])


def chats(
    bench: Bench,
    shape: Shape,
    warm_up: int = ragged.WINDOW,
    counted: int = ragged.WINDOW,
) -> Run:
    """A plain loop on ragged.py's batches, left on the host. Each row's last quarter has labels."""
    ours = Ours(bench, shape, bench.ranks)

    def take(batch: dict[str, Tensor]) -> None:
        ours.model(**batch).loss.backward()
        ours.optimizer.step()

    steps = []
    for batch, _ in ragged.batches(shape, warm_up + counted, flattened=False):
        lengths = batch["attention_mask"].sum(1, keepdim=True)
        in_prompt = torch.arange(batch["labels"].shape[1]) < lengths - lengths // 4
        batch["labels"] = batch["labels"].masked_fill(in_prompt, IGNORED)
        steps.append(Step(partial(take, batch), [_tokens_of(batch)]))
    recipe = Recipe(state_bytes=ADAMW_ON_MASTERS)
    return Run(ours.model, recipe, [step.take for step in steps[:warm_up]], steps[warm_up:])


@dataclass(frozen=True)
class Counted:
    """A row of the table. With more than one rank, the others are emulated."""

    title: str
    build: Callable[..., Run]
    shape: Shape
    options: dict[str, Any] = field(default_factory=dict)
    tp: int = 1
    dp: int = 1
    link: str | None = NVLS  # With None the builder gets no bench, and nothing is emulated.

    def variant(self, note: str, **options: Any) -> "Counted":
        return replace(self, title=f"{self.title}, {note}", options=self.options | options)


_LAYERS_8B = Counted("Llama-3 8B, 8 layers", layers, SHAPES["llama3-8b"], tp=8)
_LAYERS_70B = Counted("Llama-3 70B, 4 layers", layers, SHAPES["llama3-70b"], tp=8)
_STEP_8B = Counted("Llama-3 8B", whole_step, WHOLE_8B, tp=8)
_LONG_8B = Counted(
    "Llama-3.1 8B, `sublayers`",
    whole_step,
    less_memory.PARTS["offload"].shape,
    {"recompute": "sublayers"},
    tp=less_memory.TP,
)
_STEP_1B = Counted("Llama-3.2-1B", whole_step, ONE_GPU)
_EXPERTS = Counted("Qwen3-30B-A3B, 4 layers", layers, models.MOE)
_GPT_OSS = Counted("gpt-oss-20b, 4 layers", layers, families.GPT_OSS)
_MUON = partial(dt.Muon, adjust_lr_fn="match_rms_adamw")

ROWS = {
    "8b-layers": _LAYERS_8B,
    "8b-layers-plain": _LAYERS_8B.variant("plain loop", graphed=False),
    "8b-layers-fp8": _LAYERS_8B.variant("fp8", precision="fp8"),
    "8b-layers-regather": _LAYERS_8B.variant("`regather`", recompute="regather"),
    "8b-layers-recompute": _LAYERS_8B.variant("`sublayers`", recompute="sublayers"),
    "13b-layers": Counted("GPT-3 13B, 8 layers", layers, SHAPES["gpt3-13b"], tp=8),
    "70b-layers": _LAYERS_70B,
    "70b-layers-fp8": _LAYERS_70B.variant("fp8", precision="fp8"),
    "70b-layers-pcie": replace(
        _LAYERS_70B.variant("fp8 partial sums", partial_sums="fp8"), tp=pcie.TP, link="pcie"
    ),
    "8b": _STEP_8B,
    "8b-plain": _STEP_8B.variant("plain loop", graphed=False),
    "8b-dp": replace(_STEP_8B, dp=8),
    "8b-zero3": replace(_STEP_8B.variant("sharded weights", shard_weights=True), dp=8),
    "8b-long": _LONG_8B,
    "8b-offload": _LONG_8B.variant("`offload`", offload=True),
    "8b-offload-state": _LONG_8B.variant(
        "`offload` with the optimizer's", offload=True, offloads_state=True
    ),
    "1b": _STEP_1B,
    "1b-fp8": _STEP_1B.variant("fp8", precision="fp8"),
    "1b-fp8-accumulated": _STEP_1B.variant(
        "fp8, plain loop, 4 micro-batches", precision="fp8", graphed=False, micro_batches=4
    ),
    "1b-muon": _STEP_1B.variant("Muon", optimizer=_MUON, state_bytes=MUON_ON_MASTERS),
    "1b-lora": Counted("Llama-3.2-1B, LoRA, packed", lora_step, post_training.LORA_SHAPE),
    "1b-dpo": Counted("Llama-3.2-1B, DPO with LoRA, no graphs", dpo_step, post_training.DPO_SHAPE),
    "1b-generate": Counted("Llama-3.2-1B, `generate`", generation, rollouts.FULL.shape, link=None),
    "1b-grpo": Counted("Llama-3.2-1B, GRPO", grpo_step, rollouts.FULL.shape, link=None),
    "1b-ragged": Counted("Llama-3.2-1B, plain loop, ragged", ragged_loop, ragged.SHAPE),
    "1b-chats": Counted("Llama-3.2-1B, plain loop, chats", chats, ragged.SHAPE),
    "8b-qlora": Counted("Llama-3 8B, QLoRA", qlora_step, less_memory.PARTS["qlora"].shape),
    "gemma3": Counted("Gemma 3 1B", whole_step, models.GEMMA),
    "gemma4-layers": Counted("Gemma 4 31B, 6 layers", layers, families.PARTS["gemma4"].shape),
    "experts": _EXPERTS,
    "experts-tp": replace(_EXPERTS, tp=models.TP),
    "experts-whole": replace(_EXPERTS.variant("held whole", whole_experts=True), tp=families.TP),
    "gpt-oss-layers": _GPT_OSS,
    "gpt-oss-fp8": _GPT_OSS.variant("experts alone, fp8", roles={"mlp"}, precision="fp8"),
    "qwen3.5": Counted("Qwen3.5 2B", whole_step, qwen3_5.PARTS["hybrid"].shape),
    "qwen3.5-layers": Counted(
        "Qwen3.5 27B, 8 layers", layers, qwen3_5.PARTS["hybrid-link"].shape, tp=qwen3_5.TP
    ),
}
