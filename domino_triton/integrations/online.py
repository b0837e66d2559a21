"""GRPO and RLOO, which generate completions, score them, and train on them.

TRL's own code does each of those. Here it gets our models, and collectives over the replicas where
it would use all ranks. Whatever a user's code returns is taken from the first rank of a tp group.
"""

import json
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from torch import Tensor
from transformers import ProcessorMixin

from ..models.generation_settings import check_room, read_settings
from ..models.lone_rank import running_alone
from ..models.model import Model
from ..models.multimodal import media_token_ids
from ..sharding.all_ranks import ModelPeers, run_on_all
from .arguments import autocast, recomputation_held, refuse
from .first_rank import ANY_ERROR, from_first, lead, patient_peers
from .groups import grouped_order
from .host_copies import mirrored, shows_batches_to_a_user
from .rewards import prepare_reward_models, rewards_of_all_replicas
from .trl_kinds import ONLINE, replaced_in_trl

if TYPE_CHECKING:
    from trl import GRPOTrainer as Base
else:
    Base = object

ENTROPY_STATE = "entropy_ctrl_state.json"  # TRL writes it into a checkpoint.
TOKENS = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
_ALONE = "a tool uses a model that is split over tp, and only the first rank of a group calls tools"


class Online(Base):
    """The part of `TrainerMixin` for GRPO and RLOO. It has no state of its own."""

    _trl_trainer: str | None

    def __init__(self, **given: Any) -> None:
        if self._trl_trainer not in ONLINE:
            super().__init__(**given)
            return
        args = given["args"]
        _check_inputs(given)
        _count_replicas(args, given["model"])
        prepare_reward_models(given)
        with self._our_server(args):
            super().__init__(**given)
        self.accelerator.in_groups = True
        if args.use_vllm:
            self.vllm_generation.refuse_sampling_mask()
        else:
            _suppress_media_tokens(self.generation_config, self.model)
            self._check_room(1)  # It also refuses what `generate` would, before any training.
        if given.get("rollout_func") is not None:
            self.rollout_func = partial(self._roll_out, given["rollout_func"])

    def _our_server(self, args: Any) -> AbstractContextManager[None]:
        if not args.use_vllm:
            return nullcontext()
        from .vllm_server import ServerGeneration

        return replaced_in_trl(self, VLLMGeneration=ServerGeneration)

    @property
    def _tp_peers(self) -> ModelPeers:
        return ModelPeers(self.model.ranks, replicas=False)

    # Batches.

    def _prepare_inputs(self, *positional: Any, **named: Any) -> Any:
        if self._trl_trainer not in ONLINE:
            return super()._prepare_inputs(*positional, **named)
        from trl.trainer.utils import permute_sequence_dict

        def by_prompt(batch: dict[str, Any], order: Tensor) -> dict[str, Any]:
            batch = batch | {name: self._mirrored(batch[name]) for name in TOKENS}
            return permute_sequence_dict(batch, grouped_order(self, batch, order))

        with (
            recomputation_held(self.model),
            replaced_in_trl(
                self,
                gather=self.accelerator.gather,
                gather_object=self.accelerator.gather_objects,
                permute_sequence_dict=by_prompt,
            ),
        ):
            return super()._prepare_inputs(*positional, **named)

    def _mirrored(self, tokens: Tensor) -> Tensor:
        """One wait for a generation's tokens spares one in each call on a part of them."""
        return tokens if shows_batches_to_a_user(self) else mirrored(tokens, fetch=True)

    def evaluation_loop(self, dataloader: Any, *positional: Any, **named: Any) -> Any:
        if self._trl_trainer in ONLINE:
            size = self.args.per_device_eval_batch_size * self.model.ranks.dp.size
            formula = "per_device_eval_batch_size * dp"
            _require_whole_groups(formula, size, self.num_generations_eval)
        return super().evaluation_loop(dataloader, *positional, **named)

    def prediction_step(self, model: Any, inputs: Any, *positional: Any, **named: Any) -> Any:
        """TRL needs as many rows on each replica, so all take the whole of an uneven batch."""
        current = self.accelerator.current
        part = current.part
        if self._trl_trainer not in ONLINE or part is None or len(set(part.counts)) == 1:
            return super().prediction_step(model, inputs, *positional, **named)
        everyones = self.accelerator.gather_objects([] if part.filler else inputs)
        with patch.object(current, "part", None):
            return super().prediction_step(model, everyones, *positional, **named)

    # Generating.

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        """A prompt that one replica cannot continue is refused by all."""
        tokenize = partial(super()._tokenize_prompts, prompts)

        def checked() -> Any:
            prompt_ids, images = tokenize()
            _refuse_images(images)
            if not self.use_vllm:
                self._check_room(max(map(len, prompt_ids)))
            return prompt_ids, images

        return self._of_first_rank(checked, "with another rank's prompts: ")

    def _check_room(self, longest: int) -> None:
        stored = self.model.generation_config
        positions = self.model.config.max_position_embeddings
        settings = read_settings(stored, self.generation_config, {}, longest, positions)
        check_room(longest, settings.max_new_tokens, positions, "max_completion_length")

    def _of_first_rank(self, work: Callable[[], Any], prefix: str) -> Any:
        """Runs `work` on every rank, and gives a tp group its first rank's result."""
        results = []
        run_on_all(patient_peers(), lambda: results.append(work()), prefix=prefix, errors=ANY_ERROR)
        return from_first(self._tp_peers, results[0])

    def _generate_single_turn(self, *positional: Any, **named: Any) -> Any:
        with nullcontext() if self.use_vllm else autocast(self.args):
            return super()._generate_single_turn(*positional, **named)

    def _roll_out(self, rollout_func: Callable[..., Any], *arguments: Any) -> Any:
        """Every rank calls it, since it may generate with the model."""
        return self._of_first_rank(partial(rollout_func, *arguments), "in another rank's rollout: ")

    def _tool_call_loop(self, *positional: Any, **named: Any) -> Any:
        """The first rank of a tp group calls the tools, and the others join it for each turn."""
        take_turn = self._generate_single_turn
        loop = super()._tool_call_loop

        def call_tools(summon: Callable[..., None]) -> Any:
            def take_turn_together(prompt_ids: Any, images: Any, num_generations: int) -> Any:
                _refuse_images(images)
                summon(prompt_ids, None, num_generations)
                with running_alone(None):
                    return take_turn(prompt_ids, None, num_generations)

            with (
                patch.object(self, "_generate_single_turn", take_turn_together),
                running_alone(_ALONE),
            ):
                return loop(*positional, **named)

        return lead(self._tp_peers, call_tools, take_turn, "on the rank that calls the tools: ")

    # Scoring.

    def _calculate_rewards(self, *positional: Any, **named: Any) -> Tensor:
        calculate = partial(super()._calculate_rewards, *positional, **named)
        return rewards_of_all_replicas(self, calculate)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        *positional: Any,
        **named: Any,
    ) -> Any:
        wrapped = self.accelerator.prepare_model(model)
        call = partial(wrapped, temperature=self.temperature, _details=False)
        tokens = self._mirrored(input_ids), self._mirrored(attention_mask)
        return super()._get_per_token_logps_and_entropies(call, *tokens, *positional, **named)

    # Resuming.

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or not getattr(self, "use_adaptive_entropy", False):
            return
        path = Path(checkpoint, ENTROPY_STATE)
        if path.exists():
            saved = json.loads(path.read_bytes())
            self.entropy_coef = saved["entropy_coef"]
            self._last_world_entropy = saved["last_world_entropy"]


def _check_inputs(given: dict[str, Any]) -> None:
    if isinstance(given.get("processing_class"), ProcessorMixin):
        raise TypeError(
            "processing_class is a processor, and only text is generated; give its tokenizer"
        )
    model = given["model"]
    generates_in_step = model.engine.options.shard_weights and model.ranks.dp.size > 1
    for name in "tools", "environment_factory":
        if given.get(name) and generates_in_step and not given["args"].use_vllm:
            why = "with shard_weights=True all replicas must generate equally many turns"
            refuse(name, given[name], why)


def _refuse_images(images: Any) -> None:
    if images and any(images):
        raise ValueError("a tool or an environment returned an image, and only text is trained on")


def _suppress_media_tokens(generation_config: Any, model: Model) -> None:
    """The training pass would refuse a completion with the placeholder of an image."""
    media = media_token_ids(model.config)
    if media:
        others = generation_config.suppress_tokens or model.generation_config.suppress_tokens
        generation_config.suppress_tokens = [*(others or ()), *media]


def _count_replicas(args: Any, model: Model) -> None:
    """Corrects `generation_batch_size`, which TRL's config works out as if no ranks shared a batch.

    The config does not record whether that or `steps_per_generation` was given. Like TRL under its
    own tensor parallelism, we keep the second.
    """
    ranks = model.ranks
    size = args.per_device_train_batch_size * args.steps_per_generation * ranks.dp.size
    formula = "per_device_train_batch_size * steps_per_generation * dp"
    _require_whole_groups(formula, size, args.num_generations)
    is_default = args.steps_per_generation == args.gradient_accumulation_steps
    if size != args.generation_batch_size and not is_default:
        warnings.warn(
            f"generation_batch_size is {size} and not {args.generation_batch_size}, since the "
            f"{ranks.tp.size} ranks of a tp group share a batch; it is {formula}",
            stacklevel=1,
        )
    args.generation_batch_size = size


def _require_whole_groups(formula: str, size: int, generations: int) -> None:
    if size % generations:
        raise ValueError(
            f"{formula} is {size}, which is no multiple of the {generations} generations of a "
            "prompt; the ranks of a tp group share a batch, and count as one"
        )
