"""Our model beside transformers', for tests that take both through the same loop."""

from functools import partial

import torch

import domino_triton as dt
from domino_triton.sharding.ranks import ranks_of
from tests.reference import assert_same_tensors, gradients_of, ours_like, reference_model, tokens

SGD = partial(torch.optim.SGD, lr=0.5)


class Pair:
    """Our model, which gets this replica's sequence of a batch, and transformers', with all."""

    def __init__(self, link, family="qwen3", layers=1, **options):
        self.ranks = ranks_of(link)
        self.reference = reference_model(family, num_hidden_layers=layers)
        self.model = ours_like(self.reference, link, **options)

    def ids(self, seed=0):
        return tokens(self.ranks.dp.size, 9, seed)[self.ranks.dp.rank, None]

    def loss(self, seed=0):
        ids = self.ids(seed)
        return self.model(ids, labels=ids).loss

    def their_loss(self, seed=0):
        ids = tokens(self.ranks.dp.size, 9, seed)
        return self.reference(ids, labels=ids).loss

    def backward(self, seed=0):
        self.loss(seed).backward()
        self.their_loss(seed).backward()

    def step(self, *optimizers, tolerance=1e-4):
        for optimizer in *optimizers, SGD(self.reference.parameters()):
            optimizer.step()
        self.reference.zero_grad()
        assert_same_tensors(dt.full_state_dict(self.model), self.reference.state_dict(), tolerance)

    def assert_same_gradients(self):
        assert_same_tensors(dt.full_gradients(self.model), gradients_of(self.reference))
