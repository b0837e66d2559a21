"""Seeded sequences of what a user may do, held against transformers and torch in one process."""

import copy
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import domino_triton as dt
from domino_triton.sharding.ranks import ranks_of
from tests.compare import assert_close
from tests.ranks import mesh, on_ranks
from tests.reference import assert_same_tensors, gradients_of, ours_like, reference_model, tokens

SGD = partial(torch.optim.SGD, lr=0.2, momentum=0.5, weight_decay=0.05)
TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2}
ACTIONS = {
    "forward": 3,
    "backward": 4,
    "accumulate": 4,
    "accumulate_unsynced": 2,
    "zero_grad": 3,
    "step": 5,
}
ACTIONS |= {
    "clip": 2,
    "freeze": 2,
    "load": 2,
    "cast": 2,
    "evaluate": 1,
    "differentiate": 1,
    "save": 1,
    "resume": 1,
    "compare": 2,
}


class Loop:
    """Does everything to both sides.

    The reference departs from torch only in that a sharded optimizer clears the gradients.
    """

    def __init__(self, link, sharded, shard_weights, draw, folder):
        self.dp = ranks_of(link).dp
        self.sharded = sharded
        self.draw = draw
        self.folder = folder
        self.reference = reference_model("qwen2", num_hidden_layers=1)
        self.model = ours_like(self.reference, link, shard_weights=shard_weights)
        self.theirs = SGD(self.reference.parameters())
        self.ours = (
            dt.ShardedOptimizer(self.model, SGD, bucket_bytes=9000)
            if sharded
            else SGD(self.model.parameters())
        )
        self.parts = [(self.model.embedding, self.reference.model.embed_tokens)]
        self.parts.append((self.model.layers[0], self.reference.model.layers[0]))
        self.pending = []
        self.saved = None
        self.dtype = torch.float32
        self.tolerance = TOLERANCE[torch.float32]
        self.changes = 0
        self.start = copy.deepcopy((self.model.state_dict(), self.reference.state_dict()))

    def losses(self):
        ids = tokens(self.dp.size, 7, self.draw.randrange(1000))
        own = ids[self.dp.rank, None]
        got = self.model(own, labels=own).loss
        want = self.reference(ids, labels=ids).loss
        assert_close(got, want, self.tolerance, "loss")
        return got, want

    def forward(self):
        loss, want = self.losses()
        trainable = [p for p in self.reference.parameters() if p.requires_grad]
        self.pending.append(
            (
                loss,
                dict(zip(trainable, torch.autograd.grad(want, trainable), strict=True)),
                self.changes,
            )
        )

    def backward(self, number=None):
        if not self.pending:
            return
        loss, gradients, changes = self.pending.pop(
            self.draw.randrange(len(self.pending)) if number is None else number
        )
        try:
            loss.backward()
        except RuntimeError as error:
            assert changes != self.changes and "between this forward pass and its backward" in str(
                error
            )
            return
        for parameter, gradient in gradients.items():
            if parameter.requires_grad:
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    def accumulate(self, sync=True):
        with nullcontext() if sync else self.model.no_sync():
            self.forward()
            self.backward(-1)

    def accumulate_unsynced(self):
        self.accumulate(sync=False)

    def zero_grad(self):
        def by_hand(module):
            for parameter in module.parameters():
                parameter.grad = None

        wholes = (self.model, self.reference), (self.ours, self.theirs)
        ours, theirs = self.draw.choice(
            [*wholes, (torch.nn.Sequential(self.model), self.reference), self.parts[1]]
        )
        to_none = self.draw.random() < 0.5
        if to_none and ours is not self.ours and self.draw.random() < 0.5:
            by_hand(ours)
        else:
            ours.zero_grad(set_to_none=to_none)
        theirs.zero_grad(set_to_none=to_none)

    def step(self):
        self.ours.step()
        self.theirs.step()
        self.changed(cleared=self.sharded)

    def clip(self):
        norms = [
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).float()
            for model in (self.model, self.reference)
        ]
        assert_close(*norms, 3 * self.tolerance)

    def changed(self, cleared=False):
        self.changes += 1
        if cleared:
            self.theirs.zero_grad()

    def freeze(self):
        trainable = self.draw.random() < 0.5
        for module in self.draw.choice(self.parts):
            module.requires_grad_(trainable)

    def load(self):
        own, whole = self.start
        self.model.load_state_dict(own) if self.draw.random() < 0.5 else dt.load_full_state_dict(
            self.model, whole
        )
        self.reference.load_state_dict(whole)
        self.changed()

    def cast(self):
        self.dtype = self.draw.choice(list(TOLERANCE))
        self.model.to(self.dtype)
        self.tolerance = max(self.tolerance, TOLERANCE[self.dtype])
        self.changed()

    def evaluate(self):
        with torch.no_grad():
            self.model.eval()
            self.losses()
            self.model.train()

    def differentiate(self):
        loss, want = self.losses()
        weights = (self.model.head.norm_weight, self.reference.model.norm.weight)
        assert_close(
            *torch.autograd.grad(loss, weights[0]),
            *torch.autograd.grad(want, weights[1]),
            self.tolerance,
        )

    def save(self):
        dt.save_checkpoint(self.folder, self.model, self.ours, keep=1)
        self.saved = copy.deepcopy((self.reference.state_dict(), self.theirs.state_dict()))

    def resume(self):
        if self.saved:
            dt.load_checkpoint(self.folder, self.model, self.ours)
            self.reference.load_state_dict(self.saved[0])
            self.theirs.load_state_dict(copy.deepcopy(self.saved[1]))
            self.changed(cleared=self.sharded)

    def compare(self):
        assert_same_tensors(
            dt.full_state_dict(self.model), self.reference.state_dict(), self.tolerance
        )
        got = dt.full_gradients(self.model)
        want = gradients_of(self.reference)
        assert got.keys() == want.keys()
        if want:
            assert_same_tensors(got, want, 3 * self.tolerance)


def follow(link, sharded, shard_weights, seed, folder):
    draw = random.Random(seed)
    done = []
    loop = Loop(link, sharded, shard_weights, draw, folder / str(seed))
    try:
        for action in [
            *draw.choices(list(ACTIONS), list(ACTIONS.values()), k=25),
            "compare",
            "step",
            "compare",
        ]:
            done.append(action)
            getattr(loop, action)()
    except BaseException as error:
        error.add_note(f"seed {seed}, after {', '.join(done)}")
        raise


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp", "dp", "sharded", "seeds"),
    [(1, 1, True, 12), (1, 2, True, 8), (2, 2, True, 2), (1, 2, False, 6)],
)
@on_ranks(lambda p: p["tp"] * p["dp"])
def test_any_sequence_of_actions_gives_torchs_result_or_a_clear_refusal(
    tp, dp, sharded, seeds, tmp_path
):
    link = mesh(tp)
    for seed in range(seeds):
        follow(link, sharded, dp > 1 and seed % 2 == 1, 1000 * (tp + dp) + seed, tmp_path)
