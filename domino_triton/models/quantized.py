"""Checkpoints whose weights are stored quantized."""

from typing import Any


def check_quantization(config: Any) -> None:
    quantization = getattr(config, "quantization_config", None)
    if quantization is not None:
        raise ValueError(
            f"the config has quantization_config={quantization!r:.200}, and quantized weights are "
            "not supported; use an unquantized checkpoint, such as the model's BF16 release"
        )
