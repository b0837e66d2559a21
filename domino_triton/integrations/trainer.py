"""transformers' training loop, with the ranks of a tp group as one of its processes."""

import inspect
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.optim import Optimizer
from transformers.utils.versions import require_version

from ..models.model import Model
from ..scheduler.collectives import refuse_emulation
from ..training.optimizer import ShardedOptimizer
from .arguments import check_arguments, follow_the_model
from .batches import Batches
from .callbacks import Callbacks
from .checkpoint_folders import CheckpointFolders
from .for_trl import ForTrl, trl_bases
from .overrides import TESTED, check_accelerator, check_trainer
from .recomputation import recomputation_held, turn_on_recomputation
from .saving import Saving
from .wrapped import autocast_dtype

INPUTS = ("input_ids", "attention_mask", "position_ids")


def _by_name(kind: type, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the trainer that comes after the mixin."""
    later = kind.__mro__[kind.__mro__.index(TrainerMixin) + 1 :]
    signatures = (
        inspect.signature(vars(base)["__init__"]) for base in later if "__init__" in vars(base)
    )
    names = next(
        list(signature.parameters)[1:]
        for signature in signatures
        if "model" in signature.parameters
    )
    return dict(**dict(zip(names[: len(positional)], positional, strict=True)), **named)


class TrainerMixin(ForTrl, Saving, Batches):
    """Goes before `trl.SFTTrainer`, `trl.DPOTrainer` or a subclass of `transformers.Trainer` among a class's bases."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(
                f"dt.TrainerMixin must come before the trainer among the bases of {cls.__name__}"
            )
        if (names := trl_bases(cls)) and not {"SFTTrainer", "DPOTrainer"} & set(names):
            raise TypeError(f"TRL's {names[0]} is not supported; SFTTrainer and DPOTrainer are")

    def __init__(self, *positional: Any, **named: Any) -> None:
        for package, least in TESTED.items():
            if package != "trl" or trl_bases(type(self)):
                require_version(f"{package}>={least}", "pip install 'domino-triton[post-training]'")
        check_trainer(type(self), TrainerMixin)
        refuse_emulation("train")
        given = _by_name(type(self), positional, named)
        model, args = given.get("model"), given.get("args")
        if not isinstance(model, Model):
            what = (
                "model_init"
                if given.get("model_init")
                else f"a model that is a {type(model).__name__}"
            )
            raise TypeError(
                f"{what} is not supported; give model=dt.from_pretrained(...) or dt.from_transformers(...)"
            )
        if args is not None:
            check_arguments(args)
            follow_the_model(args, model.device)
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
        if (
            self.label_smoother is not None
        ):  # The trainer knows a causal model only by its class's name.
            self.label_smoother: Any = partial(self.label_smoother, shift_labels=True)

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **named: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = str(CheckpointFolders(Path(self.args.output_dir)).latest())
        turn_on_recomputation(self.model, self.args)
        with recomputation_held(self.model), self.callback_handler.watching():
            output = super().train(resume_from_checkpoint, *positional, **named)
        self.model.finish_pending()  # So that one replica can go on to use the model alone.
        return output

    def evaluate(self, *positional: Any, **named: Any) -> Any:
        with self.callback_handler.watching():
            return super().evaluate(*positional, **named)

    def predict(self, *positional: Any, **named: Any) -> Any:
        with self.callback_handler.watching():
            return super().predict(*positional, **named)

    def _build_accelerator_args(self, **options: Any) -> dict[str, Any]:
        self._accelerator_args = super()._build_accelerator_args(**options)
        return self._accelerator_args

    def create_accelerator_and_postprocess(self) -> None:
        from .replicas import (
            Replicas,
        )  # accelerate is optional, and `from domino_triton import *` comes here.

        check_accelerator(Replicas)
        follow_the_model(self.args, self.model.device)
        super().create_accelerator_and_postprocess()
        dtype, summed = autocast_dtype(self.args), self.args.average_tokens_across_devices
        self.accelerator: Any = Replicas(self.model, dtype, summed, **self._accelerator_args)
        objects = self.args.eval_use_gather_object
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=objects
        )

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        return self.accelerator.prepare_model(model)

    def _set_signature_columns_if_needed(self) -> None:
        """A column that happens to be called `temperature` is not for the model."""
        super()._set_signature_columns_if_needed()
        parameters = inspect.signature(type(self.model).forward).parameters.values()
        options = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
        self._signature_columns: list[str] = [
            name for name in self._signature_columns if name not in options
        ]

    def get_decay_parameter_names(self, model: Model) -> list[str]:
        return [name for name, parameter in model.named_parameters() if parameter.ndim > 1]

    def create_optimizer(self, model: Any = None) -> Optimizer:
        if self.optimizer is None:
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(
                self.args, self.model
            )
            decaying, groups = set(self.get_decay_parameter_names(self.model)), []
            for decays in True, False:
                named = self.model.named_parameters()
                if own := [
                    p for name, p in named if p.requires_grad and (name in decaying) == decays
                ]:
                    groups.append({"params": own, "weight_decay": self.args.weight_decay * decays})
            options = {"params": groups, **options}
            if self.args.ddp_bucket_cap_mb:
                options["bucket_bytes"] = self.args.ddp_bucket_cap_mb * 2**20
            self.optimizer: Optimizer | None = ShardedOptimizer(self.model, kind, **options)
        return self.optimizer

    def prediction_step(
        self,
        model: Any,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Any, Any, Any]:
        share = self.accelerator.current.share
        if share is not None:
            self.accelerator.require_one_stream(share)
        of_trl = bool(trl_bases(type(self)))
        step = super().prediction_step if of_trl else self._loss_and_logits
        loss, logits, labels = step(model, inputs, prediction_loss_only, ignore_keys)
        if (
            loss is not None and share is not None and share.short
        ):  # The loop would weight all replicas alike.
            loss = self.accelerator.reduce(
                loss * share.weight(self.accelerator.summed and not of_trl), "mean"
            )
        return loss, logits, labels

    def _loss_and_logits(
        self,
        model: Any,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None,
    ) -> tuple[Any, Any, Any]:
        """A call with labels gives no logits, so metrics that need them cost a second pass. TRL makes that itself."""
        inputs = self._prepare_inputs(inputs)
        labels = tuple(inputs.get(name) for name in self.label_names)
        labelled = bool(labels) and all(each is not None for each in labels)
        loss = (
            super().prediction_step(model, dict(inputs), True, ignore_keys)[0] if labelled else None
        )
        if prediction_loss_only:
            return loss, None, None
        with torch.no_grad():
            logits = model(**{name: inputs[name] for name in INPUTS if name in inputs}).logits
        return loss, logits, None if not labelled else labels[0] if len(labels) == 1 else labels

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.model.ranks.tp.size

    @cached_property
    def _parameters_a_rank(self) -> float:
        return self.model.num_parameters(exclude_embeddings=True) / self.model.ranks.tp.size

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        """This rank's share, since the trainer adds up all ranks'."""
        return (
            6 * inputs["input_ids"].numel() * self._parameters_a_rank
            if "input_ids" in inputs
            else 0
        )


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` for a model of ours. Every rank makes it, and calls each of its methods."""
