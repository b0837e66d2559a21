"""The benchmarks that `make gpu` runs, in order.

An entry is a script of bench/ with its flags. Its value lists the keys that it must add to the
`headline` of a results file. One with no keys fills a table of docs/performance.md.
"""

# These run side by side before anything is timed, and compile the peers of `FIRST`.
WARM_UPS = (
    "warm_up.py --peers-of llama3-8b",
    "warm_up.py --peers-of llama3-70b",
    "warm_up.py --peers-of one-gpu",
)
# These are meant to end within ten minutes of the start, so they have only the arms that their keys
# need. A plan that one has tuned is in the cache for the next.
FIRST: dict[str, tuple[str, ...]] = {
    "step.py --parts megatron --shapes llama3-8b": (
        "llama3-8b.nvls.over_megatron",
        "llama3-8b.nvls.of_optimum",
    ),
    "step.py --parts megatron --shapes llama3-70b": (
        "llama3-70b.nvls.over_megatron",
        "llama3-70b.nvls.of_optimum",
    ),
    "step.py --parts fp8 --shapes llama3-8b": (
        "llama3-8b.nvls.fp8_over_megatron",
        "llama3-8b.nvls.fp8_over_torchao",
    ),
    "step.py --parts fp8 --shapes llama3-70b": (
        "llama3-70b.nvls.fp8_over_megatron",
        "llama3-70b.nvls.fp8_over_torchao",
    ),
    "step.py --parts plain-loop --shapes llama3-8b": ("llama3-8b.nvls.plain_loop_of_graphed",),
    "step.py --parts one-gpu": ("one_gpu.over_compile", "one_gpu.fp8_over_compile"),
}
SECOND: dict[str, tuple[str, ...]] = {
    "ragged.py": ("ragged.over_transformers", "ragged.over_liger_padding_free"),
    "step.py --parts lora": ("lora.over_peft",),
    "models.py --parts gemma3": ("gemma3.over_compile",),
    "models.py --parts moe": ("moe.over_transformers",),
}
OTHERS: dict[str, tuple[str, ...]] = {
    "step.py --parts layers --shapes gpt3-13b": ("gpt3-13b.nvls.over_megatron",),
    "step.py --parts fp8 --shapes gpt3-13b": ("gpt3-13b.nvls.fp8_over_megatron",),
    "rollouts.py --parts generate": ("generate.over_transformers",),
    "rollouts.py --parts grpo": ("grpo.over_trl",),
    "less_memory.py --parts qlora": ("qlora.over_peft",),
    "less_memory.py --parts offload": ("offload.of_resident",),
    "pcie.py": ("llama3-70b.pcie.over_megatron", "llama3-70b.pcie.exact_over_megatron"),
    "step.py --parts muon": ("one_gpu.muon_of_adamw", "one_gpu.muon_of_adamw_one_batch"),
    "step.py --parts dp": ("llama3-8b.zero3.of_zero2",),
    "qwen3_5.py --parts deltanet": ("deltanet.over_fla",),
    "qwen3_5.py --parts hybrid": ("qwen3.5.over_transformers",),
    "qwen3_5.py --parts hybrid-link": ("qwen3.5-27b.nvls.of_optimum",),
    "families.py --parts gpt-oss": ("gpt-oss.over_transformers",),
    "families.py --parts gemma4": ("gemma4.over_transformers",),
    "families.py --parts moe-fp8": ("moe.fp8_over_bf16",),
    "families.py --parts moe-whole": ("qwen3-30b-a3b.nvls.whole_over_slices",),
    "models.py --parts moe-link": ("qwen3-30b-a3b.nvls.of_optimum",),
    "step.py --parts layers --shapes llama3-8b": ("llama3-8b.nvls.over_domino",),
    "step.py --parts layers --shapes llama3-70b": ("llama3-70b.nvls.over_domino",),
    "step.py --parts memory --shapes llama3-8b": ("llama3-8b.nvls.regather_peak_over_megatron",),
    "step.py --parts dpo": ("dpo.memory_of_trl",),
    "accuracy.py --parts gradients": ("fp8.gradient_error_over_torchao",),
    "accuracy.py --parts loss": ("fp8.loss_over_bf16",),
    "timeline.py": (),
    "ablation.py --shapes llama3-8b": (),
    "ablation.py --captured --shapes llama3-8b": (),
    "step.py --parts recompute": (),
    "step.py --parts layers --shapes llama3-8b --link nvlink-ring": ("llama3-8b.over_megatron",),
    "step.py --parts layers --shapes gpt3-13b --link nvlink-ring": ("gpt3-13b.over_megatron",),
    "step.py --parts layers --shapes llama3-70b --link nvlink-ring": ("llama3-70b.over_megatron",),
}
BENCHMARKS = FIRST | SECOND | OTHERS
