"""What TRL's trainers would do through peft, transformers' loaders and torch's modules, done for a model of ours."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import set_seed

from ..models.causal_lm import CausalLM
from ..nn.attention import Attention
from .recomputation import recomputation_held
from .reference import Reference

if TYPE_CHECKING:
    from trl import DPOTrainer as Base
else:
    Base = object


def trl_bases(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__ if base.__module__.startswith("trl.")]


def _disable_dropout(model: CausalLM) -> None:
    for sublayer in model.sublayers.values():
        sublayer.residual_dropout = 0.0
        if isinstance(sublayer, Attention):
            sublayer.dropout = 0.0
    for lora in model.adapter.projections.values() if model.adapter else ():
        lora.dropout = 0.0
    model.restructure()


def _prepare(given: dict[str, Any], dpo: bool) -> None:
    """Changes the trainer's arguments, and the models among them."""
    if (args := given.get("args")) is None:
        raise ValueError("args is missing; give an SFTConfig or a DPOConfig")
    if given.get("quantization_config") is not None:
        raise ValueError("quantization_config is not supported; a frozen base can be bfloat16")
    model, reference = given["model"], given.get("ref_model")
    if args.pad_to_multiple_of == "auto":
        args.pad_to_multiple_of = None  # The model rounds its rows itself.
    if (config := given.pop("peft_config", None)) is not None:
        set_seed(args.seed)
        model.add_adapter(config)
    for each in (model, reference) if dpo and args.disable_dropout else ():
        if isinstance(each, CausalLM):
            _disable_dropout(each)
    if dpo and reference is None and (model.adapter or not args.precompute_ref_log_probs):
        given["ref_model"] = Reference(model, args, base=config is not None)


class ForTrl(Base):
    def __init__(self, **given: Any) -> None:
        if names := trl_bases(type(self)):
            _prepare(given, dpo="DPOTrainer" in names)
        super().__init__(**given)
        # TRL puts a forward pass of its own on each model, which needs transformers' layers.
        for model in (given["model"], given.get("ref_model")) if names else ():
            if isinstance(model, CausalLM):
                vars(model).pop("forward", None)

    def compute_loss(self, *positional: Any, **named: Any) -> Any:
        with recomputation_held(self.model):
            return super().compute_loss(*positional, **named)

    def compute_ref_log_probs(self, model: Any, inputs: dict[str, Tensor]) -> Any:
        """With no reference, DPO reads the model itself before it learns."""
        if model is self.model:
            model = Reference(model, self.args, copy=False)
        with recomputation_held(self.model):
            return super().compute_ref_log_probs(model, inputs)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """TRL has the first rank write them for all. Data in memory has a folder a process, so there each writes."""
        from datasets import is_caching_enabled

        self.accelerator.all_are_main = not (getattr(dataset, "cache_files", None) and is_caching_enabled())
        try:
            return super()._precompute_ref_logps(dataset, name, batch_size)
        finally:
            self.accelerator.all_are_main = False
