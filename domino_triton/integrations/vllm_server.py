"""TRL's vLLM server mode, with the weights from `stream_weights`.

The job's first rank runs TRL's code as if it were the only process. The other ranks give it their
prompts, join it to gather each weight, and get its results or its error.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from trl.generation.vllm_generation import VLLMGeneration

from ..models.model import Model
from ..models.multimodal import is_in_tower, media_token_ids, whole_model_of
from ..models.weight_files import as_stored, as_stored_in_whole
from ..sharding.all_ranks import run_on_first
from .first_rank import ANY_ERROR, lead, patient_peers
from .overrides import check_trainer
from .trl_kinds import replaced_in_trl

_PREFIX = "on the rank that talks to the vLLM server: "


def _as_only_process(accelerator: Any) -> SimpleNamespace:
    return SimpleNamespace(
        state=accelerator.state,
        device=accelerator.device,
        is_main_process=True,
        process_index=0,
        wait_for_everyone=lambda: None,
    )


def _as_published(
    model: Model,
    weights: Iterator[tuple[str, Tensor]],
) -> Iterator[tuple[str, Tensor]]:
    """Yields what the model's export holds, which is what the server has loaded."""
    carried = model.decoder.source.carried
    tower = [name for name in carried.meta_tensors if is_in_tower(name)]
    whole = whole_model_of(model.config)
    if whole is None or (whole.has_text_class and not tower):
        yield from as_stored(model.decoder.family, weights)
        return
    yield from as_stored_in_whole(whole, weights)
    for name in tower:  # The server takes no update that leaves a weight out.
        yield name, carried.tensor(name).to(model.device)


def _exhaust(weights: Iterator[Any]) -> None:
    for _ in weights:
        pass


class ServerGeneration(VLLMGeneration):
    """Every rank constructs it, and calls `sync_weights` and `generate`.

    State, on the first rank and while it sends weights:
        _summon  Has the other ranks go through `stream_weights` once.
        _stream  This rank's pass through it, which it must finish even if the server fails.
    """

    _summon: Callable[[], None]
    _stream: Iterator[tuple[str, Tensor]] = iter(())

    def __init__(self, model: Model, accelerator: Any, **options: Any) -> None:
        check_trainer(type(self), ServerGeneration)
        if model.config.tie_word_embeddings and model.adapter is not None:
            _refuse_untying(model)
        super().__init__(model, _as_only_process(accelerator), **options)
        # The training pass would refuse the placeholder of an image. No bias is lower than this.
        for token in media_token_ids(model.config):
            others = self.generation_kwargs.get("logit_bias") or {}
            self.generation_kwargs["logit_bias"] = others | {token: -100}

    def _alone(self) -> AbstractContextManager[None]:
        def keep(values: list[Any], from_process: int) -> list[Any]:
            return values

        return replaced_in_trl(self, gather_object=list, broadcast_object_list=keep)

    def _init_vllm(self) -> None:
        run_on_first(patient_peers(), super()._init_vllm, prefix=_PREFIX, errors=ANY_ERROR)

    def refuse_sampling_mask(self) -> None:
        """TRL decides on it once it has asked the server."""
        if self.return_sampling_mask:
            raise ValueError(
                "log-probabilities over the server's sampling mask are not supported; leave out "
                "top_k, top_p and min_p, or set vllm_importance_sampling_correction=False"
            )

    def sync_weights(self) -> None:
        send = super().sync_weights

        def send_alone(summon: Callable[[], None]) -> None:
            self._summon = summon
            try:
                with self._alone():
                    send()
            finally:
                _exhaust(self._stream)

        self.model.finish_pending()
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()  # vLLM reads the weights on streams of its own.
        lead(patient_peers(), send_alone, lambda: _exhaust(self.model.stream_weights()), _PREFIX)

    def _iter_named_params(self) -> Iterator[tuple[str, Tensor]]:
        _exhaust(self._stream)
        self._summon()
        self._stream = self.model.stream_weights()
        for name, tensor in _as_published(self.model, self._stream):
            yield name, tensor.contiguous()

    def generate(
        self,
        prompts: list[list[int]],
        images: Any,
        num_generations: int,
        profiler: Any = None,
    ) -> tuple[Any, ...]:
        """Returns TRL's lists, each with an entry for each of this replica's prompts, or None."""
        peers = patient_peers()
        ranks = self.model.ranks
        own = [] if ranks.tp.rank else [(ranks.dp.rank, prompts)]
        by_replica = dict(pair for pairs in peers.exchange(own) for pair in pairs)
        everyones = [prompt for rank in sorted(by_replica) for prompt in by_replica[rank]]
        ask = super().generate

        def ask_alone() -> tuple[Any, ...]:
            with self._alone():
                return ask(everyones, None, num_generations, profiler)

        results = run_on_first(peers, ask_alone, prefix=_PREFIX, errors=ANY_ERROR)
        start = sum(len(by_replica[rank]) for rank in range(ranks.dp.rank))
        end = start + len(by_replica[ranks.dp.rank])
        return tuple(None if each is None else each[start:end] for each in results)


def _refuse_untying(model: Model) -> None:
    head = f"{model.decoder.family.names['head']}.weight"
    if any(name == head for name, _ in model.stream_weights()):
        raise ValueError(
            "the adapter makes the head differ from the embedding, and the vLLM server holds them "
            "as one tensor; leave both out of the LoraConfig, or set ensure_weight_tying=True"
        )
