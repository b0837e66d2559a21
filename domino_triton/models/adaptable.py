"""peft's methods, on a model of ours. Every rank calls each of them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from torch import Tensor

from ..sharding.record import owners_of
from .adapter import Adapter
from .adapter_files import find_adapter, load_adapter_tensors
from .conventions import LikeTransformers
from .lora_settings import LoraSettings


class Adaptable(LikeTransformers):
    @property
    def adapter(self) -> Adapter | None:
        return self._modules.get("peft")  # type: ignore[return-value]

    def adapter_parameters(self) -> Mapping[Tensor, Tensor | None]:
        return self.adapter.trained if self.adapter else {}

    def _require_adapter(self, method: str) -> Adapter:
        if self.adapter is None:
            raise ValueError(
                f"{method} needs an adapter, and this model has none; call add_adapter or load_adapter"
            )
        return self.adapter

    def _release_optimizers(self) -> None:
        """A sharded optimizer made before the trainable parameters changed gives its own back, and refuses to step."""
        self.finish_pending()
        for owner in owners_of(self.parameters()):
            owner.release()

    def _attach(self, settings: LoraSettings) -> Adapter:
        if self.adapter is not None:
            raise ValueError(
                "this model already has an adapter, and can have only one; call merge_and_unload first"
            )
        if owners_of(self.parameters()):
            raise ValueError(
                "a ShardedOptimizer holds this model's weights; add the adapter before making one"
            )
        self.peft = adapter = Adapter(self, settings).train(self.training)
        self.restructure()
        return adapter

    def add_adapter(self, config: Any) -> None:
        """Freezes the base, and adds LoRA as a `peft.LoraConfig` says. The first rank's generator seeds it."""
        self._attach(LoraSettings.of(config)).initialise(self.ranks.common_seed())

    def load_adapter(
        self,
        folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
    ) -> None:
        """Freezes the base, and adds a trainable adapter from peft's folder or the hub."""
        settings, weights = find_adapter(folder, revision, token)
        adapter = self._attach(settings)
        try:
            load_adapter_tensors(self, adapter, weights)
        except Exception:
            adapter.undo(self)
            del self.peft
            self.restructure()
            raise

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Calls inside the block are the base model's, and give the adapter no gradient."""
        self._require_adapter("disable_adapter")
        before, self.adapted = self.adapted, False
        try:
            yield
        finally:
            self.adapted = before

    def merge_and_unload(self) -> Self:
        """Adds the adapter into the weights, in place. As in peft, they stay frozen."""
        adapter = self._require_adapter("merge_and_unload")
        self._release_optimizers()
        adapter.merge(self)
        del self.peft
        self.config.tie_word_embeddings = bool(self.tied_names)
        self.restructure()
        return self.requires_grad_(False)
