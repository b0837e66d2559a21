"""transformers' training loop, with the ranks of a tp group as one of its processes.

`TrainerMixin` has seven parts: `Batches`, `LossFilter`, `SelectionBias`, `Saving`, `SftLoss`,
`ForTrl` and `Online`. It replaces the trainer's accelerator by `Replicas`, which wraps the model in
`Wrapped`.
"""

import inspect
import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.optim import Optimizer
from transformers.utils.versions import require_version

from ..models.balancing import check_bias_update
from ..models.decoder import NEEDS_ADAPTER
from ..models.model import Model
from ..scheduler.collectives import refuse_emulation
from ..sharding.consistency import Activity, require_replicas
from ..sharding.record import placement_of
from ..training.optimizer import ShardedOptimizer
from .arguments import (
    PAGED_ADAMW,
    autocast_dtype,
    check_arguments,
    check_label_smoothing,
    follow_the_model,
    offloads_optimizer,
    recomputation_held,
    turn_on_recomputation,
)
from .batches import Batches, is_language_model
from .by_name import load_named_models
from .callbacks import Callbacks
from .checkpoint_folders import CheckpointFolders
from .for_trl import ForTrl
from .loss_filter import LossFilter
from .online import Online
from .overrides import TESTED, check_accelerator, check_trainer
from .saving import Saving
from .selection_bias import SelectionBias
from .sft_loss import SftLoss
from .text_only import TextOnlyCollator, text_only
from .trl_kinds import trl_trainer

INPUTS = ("input_ids", "attention_mask", "position_ids")
# The names that the stock trainer does not decay. It knows GPT-2's `ln_` by their class.
UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm[._]|\.ln_")
# The loss, the logits and the labels. Each may be None.
Prediction = tuple[Any, Any, Any]


def _by_name(kind: type, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """Names the positional arguments as the trainer after the mixin does."""
    later_bases: tuple[Any, ...] = kind.__mro__[kind.__mro__.index(TrainerMixin) + 1 :]
    signatures = (
        inspect.signature(base.__init__) for base in later_bases if "__init__" in base.__dict__
    )
    signature = next(each for each in signatures if "model" in each.parameters)
    names = list(signature.parameters)[1 : 1 + len(positional)]
    return dict(**dict(zip(names, positional, strict=True)), **named)


def _require_our_model(given: dict[str, Any]) -> Model:
    model = given.get("model")
    if isinstance(model, Model):
        return model
    what = "model_init" if given.get("model_init") else f"a model that is a {type(model).__name__}"
    raise TypeError(
        f"{what} is not supported; give model=dt.from_pretrained(...) or dt.from_transformers(...)",
    )


class TrainerMixin(Online, ForTrl, SftLoss, Saving, SelectionBias, LossFilter, Batches):
    """Makes a trainer work on a model of ours, when it comes before it among a class's bases.

    The trainer is a subclass of `transformers.Trainer`, or TRL's for SFT, DPO, KTO, GRPO, RLOO or
    reward models. The one keyword of its own, `selection_bias_rate`, has each step call the model's
    `update_selection_bias`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(
                f"dt.TrainerMixin must come before the trainer among the bases of {cls.__name__}",
            )
        cls._trl_trainer = trl_trainer(cls)

    def __init__(self, *positional: Any, selection_bias_rate: float = 0.0, **named: Any) -> None:
        for package, least in TESTED.items():
            if package != "trl" or self._trl_trainer:
                require_version(f"{package}>={least}", "pip install 'domino-triton[post-training]'")
        check_trainer(type(self), TrainerMixin)
        refuse_emulation("train")
        given = _by_name(type(self), positional, named)
        if given.get("args") is not None:
            check_arguments(given["args"])
        if self._trl_trainer:
            load_named_models(given, self._trl_trainer)
        model = _require_our_model(given)
        args = given.get("args")
        if args is not None:
            check_label_smoothing(args, model)
            follow_the_model(args, model.device)
        if selection_bias_rate:
            has_adapter = given.get("peft_config") is not None
            check_bias_update(
                model.decoder, selection_bias_rate, "selection_bias_rate", has_adapter
            )
        self.selection_bias_rate = selection_bias_rate
        for name in "train_dataset", "eval_dataset":
            if name in given:
                given[name] = text_only(given[name], name)

        super().__init__(**given)

        plain: Any = self.callback_handler
        self.callback_handler: Callbacks = Callbacks(
            plain.callbacks,
            plain.model,
            plain.processing_class,
            plain.optimizer,
            plain.lr_scheduler,
        )
        self._update_tokenizer()
        if self.label_smoother is not None and is_language_model(model):
            # The trainer knows a causal model only by its class's name.
            self.label_smoother: Any = partial(self.label_smoother, shift_labels=True)

    # The entry points.

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **named: Any) -> Any:
        trains_nothing = not any(each.requires_grad for each in self.model.parameters())
        if self.model.decoder.lacks_adapter() or (self.model.is_loaded_in_4bit and trains_nothing):
            raise ValueError(NEEDS_ADAPTER)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = str(CheckpointFolders(Path(self.args.output_dir)).latest())
        turn_on_recomputation(self.model, self.args)
        with recomputation_held(self.model), self.callback_handler.watching():
            output = super().train(resume_from_checkpoint, *positional, **named)
        self.model.finish_pending()  # So that one replica can go on to use the model alone.
        return output

    def evaluate(self, eval_dataset: Any = None, *positional: Any, **named: Any) -> Any:
        eval_dataset = text_only(eval_dataset, "eval_dataset")
        with self.callback_handler.watching():
            return super().evaluate(eval_dataset, *positional, **named)

    def predict(self, test_dataset: Any, *positional: Any, **named: Any) -> Any:
        test_dataset = text_only(test_dataset, "test_dataset")
        with self.callback_handler.watching():
            return super().predict(test_dataset, *positional, **named)

    # The accelerator and the model.

    def _build_accelerator_args(self, **options: Any) -> dict[str, Any]:
        self._accelerator_args = super()._build_accelerator_args(**options)
        return self._accelerator_args

    def create_accelerator_and_postprocess(self) -> None:
        # accelerate is optional, and `from domino_triton import *` imports this file.
        from .replicas import Replicas

        check_accelerator(Replicas)
        follow_the_model(self.args, self.model.device)
        super().create_accelerator_and_postprocess()
        self.accelerator: Any = Replicas(
            self.model,
            dtype=autocast_dtype(self.args),
            summed=self.args.average_tokens_across_devices,
            **self._accelerator_args,
        )
        self.gather_function = partial(
            self.accelerator.gather_for_metrics,
            use_gather_object=self.args.eval_use_gather_object,
        )

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        return self.accelerator.prepare_model(model)

    def _set_signature_columns_if_needed(self) -> None:
        """Leaves out the model's options: a column called `temperature` is not meant for it."""
        super()._set_signature_columns_if_needed()
        parameters = inspect.signature(type(self.model).forward).parameters.values()
        options = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
        columns: list[str] = self._signature_columns
        self._signature_columns: list[str] = [name for name in columns if name not in options]

    def _get_collator_with_removed_columns(
        self,
        data_collator: Any,
        description: str | None = None,
    ) -> Any:
        collate = super()._get_collator_with_removed_columns(data_collator, description)
        return TextOnlyCollator(collate)

    # The optimizer.

    def get_decay_parameter_names(self, model: Model) -> list[str]:
        """The stock trainer's rule goes by name, so our parameters answer to transformers'."""
        by_own_name = set(super().get_decay_parameter_names(model))

        def decays(name: str, parameter: torch.Tensor) -> bool:
            placement = placement_of(parameter)
            if placement is None:
                return name in by_own_name
            return not UNDECAYED.search(placement.pieces[0].name)

        return [name for name, parameter in model.named_parameters() if decays(name, parameter)]

    def create_optimizer(self, model: Any = None) -> Optimizer:
        if self.optimizer is None:
            kind, options = self._optimizer_and_options()
            options = {"params": self._parameter_groups(), **options}
            offload = offloads_optimizer(self.args)
            if offload is not None:
                options["offload"] = offload
            if self.args.ddp_bucket_cap_mb:
                options["bucket_bytes"] = self.args.ddp_bucket_cap_mb * 2**20
            self.optimizer: Optimizer | None = ShardedOptimizer(self.model, kind, **options)
        return self.optimizer

    def _optimizer_and_options(self) -> tuple[Any, dict[str, Any]]:
        if self.optimizer_cls_and_kwargs:
            return self.optimizer_cls_and_kwargs
        args = self.args
        # A run that began on bitsandbytes' AdamW, which has no "amsgrad", stays on it.
        on_torchs = all("amsgrad" in group for group in self._saved_groups or ())
        if args.optim == PAGED_ADAMW and on_torchs:
            betas = (args.adam_beta1, args.adam_beta2)
            options = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
            return torch.optim.AdamW, options | {"offload": True}
        return self.get_optimizer_cls_and_kwargs(args, self.model)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        groups = self._grouped(set(self.get_decay_parameter_names(self.model)))
        if self._saved_groups is None or len(self._saved_groups) == len(groups):
            return groups
        # A run keeps its number of groups, and one that an earlier release began decays matrices.
        return self._grouped(
            {name for name, each in self.model.named_parameters() if each.ndim > 1}
        )

    def _grouped(self, decaying_names: set[str]) -> list[dict[str, Any]]:
        decaying: dict[str, Any] = {"params": [], "weight_decay": self.args.weight_decay}
        others: dict[str, Any] = {"params": [], "weight_decay": 0.0}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                group = decaying if name in decaying_names else others
                group["params"].append(parameter)
        return [group for group in (decaying, others) if group["params"]]

    # Evaluation.

    def prediction_step(
        self,
        model: Any,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> Prediction:
        # Another replica may have refused its batch.
        require_replicas(self.model.ranks.dp, self.model.device, Activity.TRAINER)
        accelerator = self.accelerator
        part = accelerator.current.part
        if part is not None:
            accelerator.require_one_stream(part)
        if is_language_model(self.model) and not self._trl_trainer:
            step = self._predict_in_two_passes
        else:
            step = super().prediction_step
        loss, logits, labels = step(model, inputs, prediction_loss_only, ignore_keys)

        if loss is not None and part is not None and part.short:
            # The loop would weight all replicas alike.
            weight = part.weight(summed=accelerator.summed and not self._trl_trainer)
            loss = accelerator.reduce(loss * weight, "mean")
            accelerator.current.loss_is_next = True
        return loss, logits, labels

    def _predict_in_two_passes(
        self,
        model: Any,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None,
    ) -> Prediction:
        """Gets the loss and the logits apart, since a language model gives one or the other.

        TRL's trainers make the second pass themselves.
        """
        inputs = self._prepare_inputs(inputs)
        labels = tuple(inputs.get(name) for name in self.label_names)
        labelled = bool(labels) and all(each is not None for each in labels)
        loss = None
        if labelled:
            loss, _, _ = super().prediction_step(model, dict(inputs), True, ignore_keys)
        if prediction_loss_only:
            return loss, None, None
        with torch.no_grad():
            logits = model(**{name: inputs[name] for name in INPUTS if name in inputs}).logits
        if not labelled:
            return None, logits, None
        return loss, logits, labels[0] if len(labels) == 1 else labels

    # What the trainer reports.

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.model.ranks.tp.size

    @cached_property
    def _parameters_per_rank(self) -> float:
        return self.model.num_parameters(exclude_embeddings=True) / self.model.ranks.tp.size

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        """Counts this rank's operations only, since the trainer adds up all ranks'."""
        if "input_ids" not in inputs:
            return 0
        return 6 * inputs["input_ids"].numel() * self._parameters_per_rank


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` for a model of ours. Every rank makes it, and calls each method."""
