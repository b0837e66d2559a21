"""transformers' layers alone, forward and backward, in the forms that it offers."""

import copy
from typing import Any, NamedTuple

import torch

from bench.harness import Bench, Call
from bench.workloads import Shape, layer_inputs


class LayersForm(NamedTuple):
    """A way to run the layers. Those with no window may have a `full_attention` of their own."""

    attention: str = "sdpa"
    experts: str | None = None
    compiled: bool = False
    full_attention: str | None = None

    def __str__(self) -> str:
        attention = " and ".join(filter(None, (self.attention, self.full_attention)))
        compiled = "compiled" if self.compiled else None
        return ", ".join(filter(None, (attention, self.experts, compiled)))


def _without_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With no mask, SDPA and FlashAttention are causal."""
    return args, kwargs | {"attention_mask": None}


def layers_model(bench: Bench, shape: Shape, form: LayersForm) -> Any:
    from transformers import AutoModel

    options = {"attn_implementation": form.attention, "dtype": bench.dtype}
    if form.experts:
        options["experts_implementation"] = form.experts
    with bench.device:
        model = AutoModel.from_config(shape.config, **options).train()
    model.norm = torch.nn.Identity()
    model.config.output_router_logits = False
    for layer in model.layers:
        attention = layer.self_attn
        if form.full_attention and not attention.sliding_window:
            attention.config = copy.deepcopy(attention.config)
            attention.config._attn_implementation = form.full_attention
            attention.register_forward_pre_hook(_without_mask, with_kwargs=True)
    return model


def transformers_layers(bench: Bench, shape: Shape, form: LayersForm) -> Call:
    """Returns a step that does the same work as `Layers`, on the same input."""
    model = layers_model(bench, shape, form)
    weights = list(model.layers.parameters())
    inputs, dy = layer_inputs(bench, shape)
    forward = torch.compile(model, dynamic=False, disable=not form.compiled)

    def step() -> None:
        x = inputs.detach().requires_grad_()
        y = forward(inputs_embeds=x, use_cache=False).last_hidden_state
        torch.autograd.grad(y, [x, *weights], dy)

    step()
    return step
