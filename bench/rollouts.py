"""Times generation beside transformers, and a whole GRPO step beside TRL. It adds to step.json.

Both are of Llama-3.2-1B in bf16 on one GPU, with random weights, and with nothing emulated. Each
arm has a process of its own, and the fastest form of the peer counts.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers.utils import is_flash_attn_2_available

import domino_triton as dt
from bench.harness import REHEARSAL, ROUNDS, Bench, check_options, failure, parser, summary
from bench.workloads import Shape

OURS = "ours"
Figures = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Work:
    """`shape.batch` sequences, each a prompt of `shape.seq` tokens and `new` sampled ones."""

    shape: Shape
    new: int
    group: int  # GRPO's completions of one prompt
    micro_batch: int  # GRPO's sequences in a forward and backward pass
    warm_up: int  # calls or steps that are not timed

    def prompts(self, count: int, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        size = (count, self.shape.seq)
        return torch.randint(2, self.shape.config.vocab_size, size, generator=generator)


FULL = Work(shape=Shape("llama3.2-1b", 16, 64, 512), new=256, group=8, micro_batch=16, warm_up=2)
SMALL = Work(
    shape=replace(FULL.shape, layers=1, batch=4, seq=8, small=True),
    new=3,
    group=2,
    micro_batch=2,
    warm_up=1,
)


@dataclass(frozen=True, kw_only=True)
class Form:
    """How transformers generates."""

    continuous: bool = False  # Continuous batching, which on a GPU replays CUDA graphs.
    compiled: bool = False  # Unless it is continuous, that needs a static cache.


def forms() -> dict[str, Form]:
    """The first must run, and so must one of the others."""
    found = {"generate": Form(), "continuous batching": Form(continuous=True)}
    if torch.cuda.is_available():
        found["generate, static cache, compiled"] = Form(compiled=True)
        found["continuous batching, compiled"] = Form(continuous=True, compiled=True)
    return found


def model_of(work: Work, form: Form | None) -> Any:
    """Returns ours for no `form`."""
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu else torch.float32
    if form is None:
        return dt.from_config(work.shape.config, dt.init(), dtype=dtype)
    torch._dynamo.config.recompile_limit = 64  # Past its limit, later layers would run uncompiled.
    has_flash = is_flash_attn_2_available() and (form.continuous or not form.compiled)
    with torch.device("cuda" if on_gpu else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(
            work.shape.config,
            attn_implementation="flash_attention_2" if has_flash else "sdpa",
            dtype=dtype,
        )


def _batching(work: Work, form: Form) -> dict[str, Any]:
    """Returns the fields of a `ContinuousBatchingConfig`."""
    if work.shape.small:  # It would size its cache by the machine's memory.
        return {"num_blocks": 16, "max_batch_tokens": 64}
    return {"use_cuda_graph": True, "default_compile_level": int(form.compiled)}


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _milliseconds(work: Work, moments: list[float]) -> Figures:
    """`moments` are the first call's start, and each call's end."""
    times = [1e3 * (end - start) for start, end in pairwise(moments)]
    return summary(times[work.warm_up :]) | {"first_s": times[0] / 1e3}


def generator(model: Any, work: Work, form: Form | None) -> Callable[[Tensor], None]:
    """Returns a function that continues prompts by sampling, with no stop token."""
    model.eval()
    model.generation_config.eos_token_id = None
    config = transformers.GenerationConfig(do_sample=True, top_k=0, max_new_tokens=work.new)
    config.pad_token_id = 0
    continuous = form is not None and form.continuous
    if continuous:
        config.eos_token_id = -1
        batching = transformers.ContinuousBatchingConfig(**_batching(work, form))
    elif form is not None and form.compiled:
        config.cache_implementation = "static"

    def count_new_tokens(ids: Tensor) -> int:
        if continuous:
            outputs = model.generate_batch(ids.tolist(), config, batching, persistent_manager=True)
            return sum(len(each.generated_tokens) for each in outputs.values())
        ids = ids.to(model.device)
        whole = model.generate(ids, generation_config=config, attention_mask=torch.ones_like(ids))
        return whole.numel() - ids.numel()

    def continue_prompts(ids: Tensor) -> None:
        count = count_new_tokens(ids)
        if count != len(ids) * work.new:
            raise RuntimeError(f"it made {count} tokens, not {len(ids) * work.new}")

    return continue_prompts


def generate(work: Work, form: Form | None) -> Figures:
    """Every call has new prompts, so none can be cached."""
    model = model_of(work, form)
    continue_prompts = generator(model, work, form)
    batches = [work.prompts(work.shape.batch, seed) for seed in range(work.warm_up + ROUNDS)]
    moments = [_now()]
    try:
        for ids in batches:
            continue_prompts(ids)
            moments.append(_now())
    finally:
        if form is not None and form.continuous:
            model.destroy_cached_continuous_batching_manager()
    return _milliseconds(work, moments)


def _tokenizer(size: int) -> Any:
    """A token is its number, written out. A special one is not, or it would split the others."""
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    words = [*special.values(), *map(str, range(len(special), size))]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def even_tokens(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return [statistics.fmean(token % 2 == 0 for token in ids) for ids in completion_ids]


def grpo_trainer(work: Work, form: Form | None, steps: int, folder: str) -> Any:
    """Neither side recomputes. TRL steps its weights in bf16, which spares it our fp32 masters."""
    import datasets
    import trl

    on_gpu = torch.cuda.is_available()
    model = model_of(work, form)
    prompts = work.prompts(steps * work.shape.batch // work.group, seed=0)
    rows = datasets.Dataset.from_dict({"prompt": [" ".join(map(str, p)) for p in prompts.tolist()]})
    options: dict[str, Any] = {}
    if form is not None:
        # Liger's layers would break the compiler's graphs.
        has_liger = on_gpu and find_spec("liger_kernel") is not None
        options["use_liger_kernel"] = has_liger and not form.compiled
        if form.continuous:
            options["use_transformers_continuous_batching"] = True
            options["transformers_continuous_batching_config"] = _batching(work, form)
        elif form.compiled:
            options["cache_implementation"] = "static"

    args = trl.GRPOConfig(
        folder,
        max_steps=steps,
        num_generations=work.group,
        max_completion_length=work.new,
        per_device_train_batch_size=work.micro_batch,
        gradient_accumulation_steps=work.shape.batch // work.micro_batch,
        activation_checkpointing=False,
        # The weights are bf16 anyway. With this, accelerate would cast a paged cache, and fail.
        bf16=on_gpu and not (form is not None and form.continuous),
        use_cpu=not on_gpu,
        logging_steps=steps,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    args._n_gpu = min(args.n_gpu, 1)
    trainer = (dt if form is None else trl).GRPOTrainer(
        model,
        even_tokens,
        args,
        rows,
        processing_class=_tokenizer(model.config.vocab_size),
    )
    if form is not None and form.compiled:
        trainer.generation_config.disable_compile = False  # TRL has no argument for it.
    return trainer


def grpo(work: Work, form: Form | None) -> Figures:
    """Times whole steps: generation, the reward, the passes, clipping and AdamW."""

    # Looking its base up starts CUDA, after which counts.py could not fork.
    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *arguments: Any, **others: Any) -> None:
            moments.append(_now())

        on_step_end = on_train_begin

    moments: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        trainer = grpo_trainer(work, form, work.warm_up + ROUNDS, folder)
        trainer.add_callback(Clock())
        trainer.train()

    log = trainer.state.log_history[0]
    length = log["completions/mean_length"]
    prompt = log["num_tokens"] / (trainer.state.global_step * work.shape.batch) - length
    if round(prompt) != work.shape.seq:
        raise RuntimeError(f"the prompts had {prompt:.0f} tokens, not {work.shape.seq}")
    cut_short = length < 0.98 * work.new and not work.shape.small
    if cut_short or not (REHEARSAL or log["grad_norm"] > 0):
        raise RuntimeError(f"the steps did less work than they should: {log}")
    figures = {"mean_length": length, "liger": trainer.args.use_liger_kernel}
    return _milliseconds(work, moments) | figures


Measure = Callable[[Work, Form | None], Figures]
PARTS: dict[str, tuple[Measure, str]] = {
    "generate": (generate, "generate.over_transformers"),
    "grpo": (grpo, "grpo.over_trl"),
}


def measure_arms(measure: Measure, work: Work) -> dict[str, Figures]:
    # A fork cannot use CUDA.
    start = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    arms = {}
    for name, form in ({OURS: None} | forms()).items():
        try:
            with ProcessPoolExecutor(1, start) as process:
                arms[name] = process.submit(measure, work, form).result()
        except Exception as error:
            if form in (None, Form()):
                raise
            arms[name] = failure(error)
        print(name, arms[name], flush=True)
    if not any("ms" in arms[name] for name, form in forms().items() if form != Form()):
        raise SystemExit("the peer ran only in its plainest form, so a ratio would flatter us")
    return arms


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    given = options.parse_args()
    check_options(given)
    if "RANK" in os.environ:
        raise SystemExit("it starts processes of its own; run it without torchrun")
    work = SMALL if given.small else FULL
    found = {part: measure_arms(PARTS[part][0], work) for part in given.parts}

    bench = Bench(given, tp=1)
    for part, arms in found.items():
        fastest = min(arm["ms"] for name, arm in arms.items() if name != OURS and "ms" in arm)
        details = {
            "shape": f"{work.shape}, and {work.new} new ones",
            "link": "none needed",
            "peer_versions": {name: version(name) for name in ("transformers", "trl")},
            "arms": arms,
        }
        headline = {PARTS[part][1]: fastest / arms[OURS]["ms"]}
        bench.record_part(part, {work.shape.preset: details}, headline=headline)


if __name__ == "__main__":
    main()
