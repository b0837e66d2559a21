"""Lines from ordinary scripts give what they give on transformers' model in one process."""

import copy
import gc
import io
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

import domino_triton as dt
from domino_triton.sharding import meetings
from domino_triton.sharding.sharded_tensor import local_of
from tests.adapters import adapted_pair, assert_like_peft
from tests.compare import assert_close
from tests.pairs import SGD, Pair
from tests.ranks import gathered, mesh, on_ranks, rank
from tests.reference import VOCABULARY, assert_same_tensors, padded_batch, same_normal, tokens

ADAMW = partial(torch.optim.AdamW, lr=1e-2, eps=1e-4, weight_decay=0.5)


def setups(kind=SGD, family="qwen3"):
    """At tp=2 and dp=2: a torch optimizer and a sharded one, with and without sharded weights."""
    warnings.simplefilter("error")
    link = mesh(2)
    for shard_weights in False, True:
        for sharded in False, True:
            pair = Pair(link, family, shard_weights=shard_weights)
            model = pair.model
            yield pair, dt.ShardedOptimizer(model, kind) if sharded else kind(model.parameters())


def embeddings(pair):
    return [model.get_input_embeddings().weight for model in (pair.model, pair.reference)]


def assert_same_weights(pair):
    assert_same_tensors(dt.full_state_dict(pair.model), pair.reference.state_dict())


def saved(value):
    """The first rank's file, which every rank has helped to write."""
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(gathered(file.getvalue())[0]), weights_only=True)


@on_ranks(4)
def test_clipping_and_a_gradient_scaler():
    for pair, optimizer in setups():
        clips = [
            lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.3),
            lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, "inf", foreach=False),
            lambda model: dt.clip_grad_norm_(model, 0.3),
        ]
        for seed, clip in enumerate(clips):
            with pair.model.no_sync():
                pair.backward(seed)
            norm = clip(pair.model)
            assert_close(norm, clip(pair.reference), 1e-4)
            assert len(set(gathered(norm.item()))) == 1
            pair.step(optimizer)
            optimizer.zero_grad()

        scaler = torch.amp.GradScaler("cpu")
        for overflows in True, False:
            scaler.scale(pair.loss()).backward()
            if overflows:  # in one rank's shard
                embeddings(pair)[0].grad[-1, -1] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            if not isinstance(optimizer, dt.ShardedOptimizer):  # Even a skipped step clears.
                optimizer.zero_grad()
        assert scaler.get_scale() == 2**15
        pair.their_loss().backward()
        pair.step()


@on_ranks(4)
def test_state_dicts_that_every_rank_loads_from_the_first_ranks_file():
    for (pair, optimizer), (fresh, resumed) in zip(setups(ADAMW), setups(ADAMW), strict=True):
        theirs = ADAMW(pair.reference.parameters())
        pair.backward()
        optimizer.step()
        theirs.step()
        theirs.zero_grad()
        weights = saved(pair.model.state_dict())
        assert {type(each) for each in weights.values()} == {torch.Tensor}
        fresh.model.load_state_dict(weights)
        resumed.load_state_dict(saved(optimizer.state_dict()))
        fresh.reference = pair.reference
        fresh.backward(1)
        resumed.step()
        theirs.step()
        assert_same_weights(fresh)
        for parameter, state in resumed.state.items():
            assert local_of(state["exp_avg"]).shape == local_of(parameter).shape

    # Whole tensors fit any layout, and can take the parameters' place.
    other = Pair(mesh(4))
    other.model.load_state_dict(saved(fresh.model.state_dict()), assign=True)
    other.reference = fresh.reference
    other.reference.zero_grad()
    other.backward()
    other.assert_same_gradients()


@on_ranks(4)
def test_a_rank_that_needs_the_others_alone_is_told_so():
    pairs = list(setups(ADAMW))
    for pair, optimizer in pairs:
        pair.loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        weight = embeddings(pair)[0]
        if rank() == 0:
            meetings.ALONE = 0.05
            assert "model.embed_tokens.weight" in repr(weight)
            for alone in (
                lambda model=pair.model: torch.save(model.state_dict(), io.BytesIO()),
                lambda optimizer=optimizer: torch.save(optimizer.state_dict(), io.BytesIO()),
                weight.detach().norm,
                weight.detach()[0].tolist,
            ):
                with pytest.raises(RuntimeError, match=r"did not join .* dt\.save_checkpoint"):
                    alone()
            meetings.ALONE = 60
        dist.barrier()
        assert len(set(gathered(weight.detach().norm().item()))) == 1
    with pytest.raises(RuntimeError, match="while another is in"):
        weight.detach().norm() if rank() % 2 else weight.detach().sum()
    with pytest.raises(RuntimeError, match=r"is sharded, .* dt\.full_state_dict"):
        weight.data_ptr()


@on_ranks(4)
def test_reading_and_editing_weights():
    for pair, optimizer in setups(family="llama"):
        models = pair.model, pair.reference
        averages = [[p.detach().clone() for p in model.parameters()] for model in models]
        weights = embeddings(pair)
        assert weights[0].shape == (VOCABULARY, 72)
        assert len({sum(p.numel() for p in model.parameters()) for model in models}) == 1
        for seed in range(2):
            losses = pair.loss(seed), pair.their_loss(seed)
            for model, loss, weight in zip(models, losses, weights, strict=True):
                penalty = sum(p.square().sum() for p in model.parameters()) / 100 + weight.norm()
                (loss + penalty).backward()
            for weight in weights:
                weight.grad[:5] = 0
            pair.assert_same_gradients()
            optimizer.step()
            optimizer.zero_grad()
            SGD(pair.reference.parameters()).step()
            pair.reference.zero_grad()
            with torch.no_grad():
                for model, average, weight in zip(models, averages, weights, strict=True):
                    torch._foreach_lerp_(average, list(model.parameters()), 0.5)
                    weight[-2:] = 0
                    weight.data[3] = weight[4:9].mean(0)

        # An evaluation on the average, and back.
        live = [[p.data for p in model.parameters()] for model in models]
        for values in averages, live:
            for model, own in zip(models, values, strict=True):
                for parameter, tensor in zip(model.parameters(), own, strict=True):
                    parameter.data = tensor
            assert_close(pair.loss(), pair.their_loss(), 1e-4)
        pair.backward()
        pair.step(optimizer)

        nn.init.normal_(weights[0])  # Each rank has its own seed.
        assert len({str(each) for each in gathered(weights[0].tolist())}) == 1


@on_ranks(4)
def test_an_averaged_copy_of_the_model():
    link = mesh(2)
    pair = Pair(link, "llama")
    optimizer = dt.ShardedOptimizer(pair.model, SGD)
    pair.backward()
    ours, theirs = averages = [AveragedModel(model) for model in (pair.model, pair.reference)]
    for seed in range(2):
        optimizer.step()
        SGD(pair.reference.parameters()).step()
        pair.reference.zero_grad()
        for average, model in zip(averages, (pair.model, pair.reference), strict=True):
            average.update_parameters(model)
        pair.backward(seed)
    assert_close(ours(pair.ids()).logits, theirs(pair.ids()).logits, 1e-4)
    assert_same_weights(pair)

    model, peft_model = adapted_pair("llama", link)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        model.merge_and_unload().head.norm_weight.zero_()
    assert_like_peft(twin, peft_model, padded_batch())
    with pytest.raises(TypeError, match="shard_weights=True cannot be copied"):
        copy.deepcopy(Pair(link, shard_weights=True).model)


@on_ranks(4)
def test_gradients_that_a_user_keeps_replaces_or_hooks():
    for pair, optimizer in setups():
        models = pair.model, pair.reference
        pair.backward()
        kept = [[p.grad for p in model.parameters()] for model in models]
        for model in models:
            model.zero_grad()
        pair.backward(1)
        for model, gradients in zip(models, kept, strict=True):
            for parameter, earlier in zip(model.parameters(), gradients, strict=True):
                parameter.grad = parameter.grad - 2 * earlier
        pair.step(optimizer)
        optimizer.zero_grad()

        seen = []
        mask = same_normal(VOCABULARY, 48) > 0
        for weight in embeddings(pair):
            weight.register_hook(lambda gradient, mask=mask: gradient.clamp(-0.01, 0.01) * mask)
            weight.register_post_accumulate_grad_hook(lambda p, to=seen: to.append(p.grad.norm()))
        with pair.model.no_sync():
            pair.backward(2)
        pair.backward(3)
        assert len(seen) == 4
        assert_close(seen[2], seen[3], 1e-4)
        pair.step(optimizer)


@on_ranks(4)
def test_a_head_without_a_gradient_is_not_decayed():
    for pair, optimizer in setups(ADAMW):
        theirs = ADAMW(pair.reference.parameters())
        # At the second step, one replica uses the logits.
        for step in range(2):
            out = pair.model(pair.ids())
            loss = out.last_hidden_state.sin().mean()
            if step and pair.ranks.dp.rank:
                loss = loss + out.logits.sin().mean()
            loss.backward()
            assert (pair.model.head.weight.grad is None) == (step == 0)
            hidden = pair.reference.model(tokens(2, 9)).last_hidden_state
            loss = hidden.sin().mean()
            if step:
                loss = loss + pair.reference.lm_head(hidden[1]).sin().mean() / 2
            loss.backward()
            for each in optimizer, theirs:
                each.step()
                each.zero_grad()
            assert_same_weights(pair)


class Parent(nn.Module):
    def __init__(self, body, head):
        super().__init__()
        self.body = body
        self.head = head

    def forward(self, ids):
        return self.head(self.body(ids).last_hidden_state)


@on_ranks(4)
def test_a_head_of_ones_own_starts_equal_and_is_averaged():
    warnings.simplefilter("error")
    link = mesh(2)
    for where, sharded in [
        ("attached", False),
        ("attached", True),
        ("in a parent", False),
        ("in a parent", True),
        ("in the optimizer", False),
    ]:
        pair = Pair(link)
        head = nn.Linear(48, 3)  # Each rank has its own seed.
        theirs = Parent(pair.reference.model, gathered(head)[0])
        holder = Parent(pair.model, head) if where == "in a parent" else pair.model
        if where == "attached":
            pair.model.value = head
        if sharded:
            optimizers = [dt.ShardedOptimizer(holder, SGD)]
        elif where == "in the optimizer":
            optimizers = [SGD([{"params": each.parameters()} for each in (holder, head)])]
        else:
            rest = [p for p in holder.parameters() if hasattr(p, "placement")]
            optimizers = [SGD(head.parameters()), SGD(rest)]

        def loss(seed, pair=pair, head=head):
            return head(pair.model(pair.ids(seed)).last_hidden_state).sin().mean()

        for step in range(3):
            with pair.model.no_sync():
                loss(step).backward()
            theirs(tokens(2, 9, step)).sin().mean().backward()
            if step != 1:
                loss(9).backward()
                theirs(tokens(2, 9, 9)).sin().mean().backward()
            if step:
                norms = [
                    nn.utils.clip_grad_norm_(each.parameters(), 9) for each in (head, theirs.head)
                ]
                assert_close(*norms, 1e-4)
            if step != 2:
                nn.utils.clip_grad_norm_(
                    list(dict.fromkeys([*head.parameters(), *pair.model.parameters()])), 0.1
                )
                nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
            for optimizer in *optimizers, SGD(theirs.parameters()):
                optimizer.step()
                optimizer.zero_grad()
        assert_same_tensors(head.state_dict(), theirs.head.state_dict())
        weights = dt.full_state_dict(pair.model)
        ours = {name: each for name, each in weights.items() if not name.startswith("value")}
        assert_same_tensors(ours, pair.reference.state_dict())


@on_ranks(4)
def test_a_probe_with_dropout_on_a_frozen_model():
    pair = Pair(mesh(2))
    pair.model.probe = probe = nn.Sequential(nn.Dropout(0.5), nn.Linear(48, 2))
    optimizer = SGD(probe.parameters())
    for seed in range(2):
        with torch.no_grad():
            hidden = pair.model(pair.ids(seed)).last_hidden_state
        probe(hidden).sin().mean().backward()
        optimizer.step()
    assert all(torch.equal(each, probe[1].weight) for each in gathered(probe[1].weight))


@on_ranks(2)
def test_a_dropped_model_is_freed():
    link = mesh(1)
    for shard_weights in False, True:
        pair = Pair(link, shard_weights=shard_weights)
        optimizer = None if shard_weights else dt.ShardedOptimizer(pair.model)
        parent = Parent(pair.model, nn.Linear(48, 1))
        parent(pair.ids()).sum().backward()
        weight = weakref.ref(pair.model.head.weight)
        del pair, optimizer, parent
        gc.collect()
        assert weight() is None


@on_ranks(4)
def test_layers_of_ones_own_ahead_of_a_stack_and_on_one_replica_only():
    link = mesh(2)

    class Network(nn.Module):
        def __init__(self, where):
            super().__init__()
            self.first = nn.Linear(4, 16)
            self.stack = dt.nn.Stack([dt.nn.MLP(16)], where, seed=0)
            self.rare = nn.Linear(16, 16)
            self.never = nn.Linear(1, 1)

        def forward(self, x, rare):
            y = self.stack(self.first(x))
            return (self.rare(y) if rare else y).square().mean()

    ours = Network(link)
    replica = link["dp"].get_local_rank()
    x = same_normal(2, 1, 5, 4)
    first_ranks = gathered(copy.deepcopy(ours.first.state_dict()))[0]
    ours(x[replica], rare=replica == 1).backward()
    assert_same_tensors(ours.first.state_dict(), first_ranks, 0)
    alone = Network(link["tp"].get_group())
    dt.load_full_state_dict(alone, dt.full_state_dict(ours))
    ((alone(x[0], rare=False) + alone(x[1], rare=True)) / 2).backward()
    assert_same_tensors(dt.full_gradients(ours), dt.full_gradients(alone))
    assert ours.never.weight.grad is None


class Lamb(torch.optim.SGD):
    """Under a name that says nothing, a step that depends on each tensor's norms."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad = p.grad * p.norm() / (p.grad.norm() + 1e-3)
        super().step()
        for p in self.param_groups[0]["params"]:
            p -= 0.01 * p.mean(-1, keepdim=True)


class Late(torch.optim.SGD):
    """Element-wise at first."""

    @torch.no_grad()
    def update(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["step"] = self.state[p].get("step", 0) + 1
            p -= p.grad if self.state[p]["step"] < 5 else p.grad / p.grad.norm()

    step = update


@pytest.mark.slow
@on_ranks(4)
def test_optimizers_that_are_not_element_wise(tmp_path):
    warnings.simplefilter("error")
    for tp, family, kind, shard_weights in [
        (2, "qwen3", partial(torch.optim.Adafactor, lr=0.1), False),
        (1, "gpt2", partial(Lamb, lr=0.05), True),
        (2, "qwen3", partial(torch.optim.Muon, lr=0.02, ns_steps=1), False),
    ]:

        def make(model, kind=kind):
            return kind([p for p in model.parameters() if p.ndim == 2 or kind.func is Lamb])

        link = mesh(tp)
        pair = Pair(link, family, shard_weights=shard_weights)
        with pytest.raises(ValueError, match=r"element-wise|2D"):
            dt.ShardedOptimizer(pair.model, kind)
        start = copy.deepcopy(pair.reference.state_dict())
        optimizer = make(pair.model)
        theirs = make(pair.reference)
        for seed in range(3):
            pair.backward(seed)
            for each in optimizer, theirs:
                each.step()
                each.zero_grad()
            # Both ways of resuming.
            dt.save_checkpoint(tmp_path, pair.model, optimizer)
            state = saved(optimizer.state_dict())
            optimizer = make(pair.model)
            if seed:
                optimizer.load_state_dict(state)
            else:
                dt.load_checkpoint(tmp_path, pair.model, optimizer)
        changes = [
            {name: weights[name] - start[name] for name in start}
            for weights in (dt.full_state_dict(pair.model), pair.reference.state_dict())
        ]
        assert_same_tensors(*changes, 2e-2 if kind.func is torch.optim.Muon else 1e-3)

    optimizer = Late(pair.model.parameters())
    with pytest.raises(ValueError, match=r"Late is not element-wise, .*q_proj.* are one parameter"):
        for _ in range(5):
            pair.loss().backward()
            optimizer.step()


class Factored(torch.optim.SGD):
    """Element-wise for small matrices, and in a group that does not ask for more."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                large = group.get("factored") and p.ndim == 2 and min(p.shape) > 32
                p -= p.grad / (p.grad.square().mean(0).sqrt() + 0.1 if large else 1)
                if group.get("fails"):
                    raise KeyboardInterrupt


@on_ranks(2)
def test_groups_step_hooks_and_an_interrupted_step():
    def make(model):
        vectors, matrices = ([p for p in model.parameters() if p.ndim == n] for n in (1, 2))
        return [{"params": vectors}, {"params": matrices, "factored": True}]

    pair = Pair(mesh(2))
    with pytest.raises(ValueError, match="Factored is not element-wise"):
        dt.ShardedOptimizer(pair.model, Factored, params=make(pair.model))
    for kind in SGD, Factored:
        seen = []
        pair.backward()
        for model, weight in zip((pair.reference, pair.model), embeddings(pair)[::-1], strict=True):
            optimizer = kind(make(model))
            clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()), 0.1)
            optimizer.register_step_pre_hook(lambda *_, clip=clip: clip() and None)
            optimizer.register_step_post_hook(lambda *_, w=weight, to=seen: to.append(w.sum()))
            optimizer.step()
            optimizer.zero_grad()
        assert_same_weights(pair)
        assert_close(*seen, 1e-4)

    pair.loss().backward()
    optimizer.param_groups[0]["fails"] = True
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    optimizer.param_groups[0]["fails"] = False
    assert pair.model.layers[0]["mlp"].in_weight.norm() > 0
    with pytest.raises(RuntimeError, match="was interrupted"):
        optimizer.step()
    optimizer.step()
    optimizer.zero_grad()
    assert all(p.grad is None for p in pair.model.parameters())


class Lookahead(torch.optim.Optimizer):
    """A trial of a copy of it would step the real parameters."""

    def __init__(self, parameters):
        self.inner = SGD(parameters)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure):
        self.inner.step(closure)


@on_ranks(2)
def test_a_step_with_a_closure():
    def closure(model, optimizer, loss):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return value

    for kind in SGD, Lookahead, partial(torch.optim.LBFGS, lr=0.5, max_iter=2):
        pair = Pair(mesh(2))
        for model, loss in (pair.model, pair.loss), (pair.reference, pair.their_loss):
            optimizer = kind(model.parameters())
            optimizer.step(partial(closure, model, optimizer, loss))
        assert_same_weights(pair)


class Dot(torch.autograd.Function):
    """As a fused loss is written."""

    @staticmethod
    def forward(ctx, weight, replica):
        ctx.x = same_normal(*weight.shape, seed=replica)
        return (weight.detach() * ctx.x).sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.x, None


@on_ranks(4)
def test_a_parameter_in_ones_own_operations_on_each_replicas_data():
    for pair, optimizer in setups():
        ours, theirs = embeddings(pair)

        def loss(weight, replica):
            x = same_normal(*weight.shape, seed=replica)
            return (weight * x).sin().mean() + nn.functional.linear(x[:3], 2 * weight).sin().mean()

        (pair.loss() + loss(ours, pair.ranks.dp.rank)).backward()
        (pair.their_loss() + (loss(theirs, 0) + loss(theirs, 1)) / 2).backward()
        pair.assert_same_gradients()
        pair.step(optimizer)
        optimizer.zero_grad()

        ours, theirs = (
            model.get_output_embeddings().weight for model in (pair.model, pair.reference)
        )
        Dot.apply(ours, pair.ranks.dp.rank).backward()
        ((Dot.apply(theirs, 0) + Dot.apply(theirs, 1)) / 2).backward()
        pair.step(optimizer)
