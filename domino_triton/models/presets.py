"""Shapes that need no download. They have no weights and no tokenizer."""

from typing import Any

BYTE_VOCABULARY = 257  # the bytes, and the end of a document


def _llama_like(
    *,
    hidden: int,
    layers: int,
    heads: int,
    kv_heads: int,
    width: int,
    **changes: Any,
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        **changes,
    }


PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _llama_like(
        hidden=128,
        layers=3,
        heads=8,
        kv_heads=4,
        width=384,
        max_position_embeddings=2048,
        rope_theta=10000.0,
        vocab_size=BYTE_VOCABULARY,
        bos_token_id=BYTE_VOCABULARY - 1,
        eos_token_id=BYTE_VOCABULARY - 1,
    ),
    "gpt3-13b": {
        "model_type": "gpt2",
        "n_embd": 5120,
        "n_layer": 40,
        "n_head": 40,
        "n_positions": 2048,
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
    },
    "llama3.2-1b": _llama_like(
        hidden=2048,
        layers=16,
        heads=32,
        kv_heads=8,
        width=8192,
        tie_word_embeddings=True,
        max_position_embeddings=131072,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    ),
    "llama3-8b": _llama_like(hidden=4096, layers=32, heads=32, kv_heads=8, width=14336),
    "llama3-70b": _llama_like(hidden=8192, layers=80, heads=64, kv_heads=8, width=28672),
    "gemma3-1b": _llama_like(
        model_type="gemma3_text",
        hidden=1152,
        layers=26,
        heads=4,
        kv_heads=1,
        width=6912,
        vocab_size=262144,
        max_position_embeddings=32768,
        sliding_window=512,
        rms_norm_eps=1e-6,
        rope_theta=1e6,
    ),
    "qwen3-30b-a3b": _llama_like(
        model_type="qwen3_moe",
        hidden=2048,
        layers=48,
        heads=32,
        kv_heads=4,
        width=6144,
        vocab_size=151936,
        max_position_embeddings=40960,
        head_dim=128,
        rms_norm_eps=1e-6,
        rope_theta=1e6,
        norm_topk_prob=True,
        output_router_logits=True,  # A new router needs the balancing loss.
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
}
