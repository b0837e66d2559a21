"""What people do in a loop of their own.

Each gives plain torch's result, or says why it cannot, on every rank.
"""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations

import domino_triton as dt
from domino_triton.graphs.step import Graphed
from domino_triton.scheduler.collectives import Collectives, backend_of
from domino_triton.scheduler.plan import COMM
from domino_triton.sharding.ranks import Ranks, ranks_of
from tests.compare import assert_close
from tests.pairs import SGD, Pair
from tests.ranks import gathered, mesh, on_ranks, rank
from tests.reference import (
    VOCABULARY,
    assert_same_tensors,
    gradients_of,
    ours_like,
    same_normal,
    tokens,
)


def drop_each_gradient(model):
    for parameter in model.parameters():
        parameter.grad = None


def zero_each_gradient(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.zero_()


@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(2)
def test_zero_grad_in_each_spelling_under_a_sharded_optimizer(tp):
    pair = Pair(mesh(tp))
    model = pair.model
    optimizer = dt.ShardedOptimizer(model, SGD)
    spellings = [optimizer.zero_grad, model.zero_grad, nn.Sequential(model).zero_grad]
    for clear in (
        *spellings,
        partial(model.zero_grad, set_to_none=False),
        partial(drop_each_gradient, model),
        partial(zero_each_gradient, model),
    ):
        pair.loss(1).backward()
        with model.no_sync():
            pair.loss(2).backward()
        clear()
        pair.backward()
        pair.step(optimizer)
    pair.backward()
    for layer in model.layers[0], pair.reference.model.layers[0]:
        layer.zero_grad()
    pair.step(optimizer)


@on_ranks(2)
def test_changes_between_a_forward_pass_and_its_backward():
    link = mesh(2)
    pair = Pair(link, "gpt2", overlap=dt.Overlap(1))
    ids = tokens(1, 10)  # No padding, which would copy them anyway.
    losses = []
    for each in pair.reference, pair.model:
        given = ids.clone()
        losses.append(each(given, labels=given).loss)
    given.copy_(tokens(1, 10, 1))
    sum(losses).backward()
    pair.assert_same_gradients()
    for make in lambda m: dt.ShardedOptimizer(m, SGD), lambda m: SGD(m.parameters(), fused=True):
        pair = Pair(link)
        model = pair.model
        optimizer = make(model)
        for change in (
            optimizer.step,
            lambda m=model: m.load_state_dict(m.state_dict()),
            model.bfloat16,
        ):
            pair.loss().backward()
            loss = pair.loss()
            change()
            with pytest.raises(
                RuntimeError,
                match=r"weight was modified .* between this forward pass and its backward",
            ):
                loss.backward()


@on_ranks(2)
def test_casts_and_loads_after_the_optimizer_was_made():
    link = mesh(1)
    early = Pair(link)
    late = Pair(link)
    optimizers = [
        dt.ShardedOptimizer(early.model.bfloat16(), lr=1e-2),
        dt.ShardedOptimizer(late.model, lr=1e-2),
    ]
    late.model.to(torch.bfloat16)
    for pair, optimizer in zip((early, late), optimizers, strict=True):
        for seed in range(3):
            pair.loss(seed).backward()
            optimizer.step()
    assert early.loss() == late.loss() < 0.9 * late.their_loss()
    optimizers[1].step()  # So that the next call has weights to gather.
    late.model.float()
    with torch.inference_mode():
        before = late.loss()
    late.loss().backward()
    optimizers[1].step()
    assert late.loss() < before

    pair = Pair(link, dtype=torch.bfloat16)
    model = pair.model
    optimizer = dt.ShardedOptimizer(model, SGD)
    start = copy.deepcopy(pair.model.state_dict())

    def in_place(write):
        for name, parameter in model.named_parameters():
            write(parameter, start[name])

    writes = (
        torch.no_grad()(lambda p, t: p.copy_(t)),
        lambda p, t: p.data.copy_(t),
        lambda p, t: setattr(p, "data", t + 0),
    )
    for restore in (
        partial(model.load_state_dict, start),
        *(partial(in_place, write) for write in writes),
    ):
        pair.loss().backward()
        optimizer.step()  # The other replica's half of the weights is now yet to be gathered.
        restore()
        optimizer.step()  # on no gradient
        assert all(torch.equal(tensor, start[name]) for name, tensor in model.state_dict().items())
    with pytest.raises(ValueError, match="assign=True"):
        model.load_state_dict(start, assign=True)
    model.layers[0]["mlp"].float()
    with pytest.raises(RuntimeError, match="partly cast the model before making a Sharded"):
        optimizer.step()


@on_ranks(1)
def test_an_edit_of_some_weights_keeps_the_masters_of_the_others():
    """Updates too small for bf16 must still add up."""
    mesh()
    model = nn.ParameterList([torch.ones(4, dtype=torch.bfloat16)])
    optimizer = dt.ShardedOptimizer(model, torch.optim.SGD, lr=2**-12)
    for _ in range(64):
        model[0].sum().backward()
        optimizer.step()
        with torch.no_grad():
            model[0][0] = 0
    assert model[0].tolist() == [0, *[1 - 2**-6] * 3]


@on_ranks(2)
def test_a_last_backward_inside_no_sync():
    link = mesh(1)
    pair = Pair(link)
    optimizer = dt.ShardedOptimizer(pair.model, SGD)
    for _ in range(2):
        pair.backward(1)
        with pair.model.no_sync():
            pair.backward(2)
        pair.assert_same_gradients()
        pair.step(optimizer)
    pair = Pair(link)
    for seed in range(2):
        with pair.model.no_sync():
            pair.backward(seed)
    pair.step(SGD(pair.model.parameters()))


@on_ranks(2)
def test_two_optimizers_on_one_model():
    pair = Pair(mesh(1))
    halves = [[p for p in pair.model.parameters() if p.ndim == ndim] for ndim in (1, 2)]
    optimizers = [
        dt.ShardedOptimizer(pair.model, SGD, params=half, bucket_bytes=9000) for half in halves
    ]
    for seed in range(2):
        pair.backward(seed)
        for optimizer in optimizers:
            optimizer.step()
        SGD(pair.reference.parameters()).step()
        pair.reference.zero_grad()
    pair.backward()
    under_way = pair.loss()
    newer = dt.ShardedOptimizer(pair.model, SGD)  # It inherits the gradient so far.
    with pytest.raises(RuntimeError, match="between this forward pass and its backward"):
        under_way.backward()
    for optimizer in optimizers:
        with pytest.raises(RuntimeError, match="a second ShardedOptimizer has taken over"):
            optimizer.step()
    pair.backward(1)
    pair.step(newer)
    pair.backward(2)
    pair.step(SGD(pair.model.parameters()))
    pair.model.zero_grad()
    pair.backward(3)
    pair.step(newer)


@on_ranks(2)
def test_autograd_grad_and_backward_to_some_inputs_leave_other_gradients_alone():
    link = mesh(1)
    x = same_normal(2, 5, 16)
    alone = dt.nn.Stack([dt.nn.MLP(16)], link["tp"].get_group(), seed=0)
    d_x, *want = torch.autograd.grad(
        alone(x.requires_grad_()).square().sum() / 2, [x, *alone.parameters()]
    )
    for sharded in False, True:
        stack = dt.nn.Stack([dt.nn.MLP(16)], link, seed=0)
        own = x[rank(), None].detach().requires_grad_()
        _ = sharded and dt.ShardedOptimizer(stack)
        stack(own).square().sum().backward()
        before = dt.full_gradients(stack)
        assert_close(torch.autograd.grad(stack(own).square().sum(), own)[0][0], 2 * d_x[rank()])
        stack(own).sum().backward(inputs=[own])
        for got, expected in zip(
            torch.autograd.grad(stack(own).square().sum(), [*stack.parameters()]), want, strict=True
        ):
            assert_close(got, expected)
        stack(own).square().sum().backward(inputs=[stack.layers[0].out_weight])
        name = "layers.0.down.weight"
        assert_same_tensors(dt.full_gradients(stack), before | {name: 2 * before[name]})


@on_ranks(2)
def test_hidden_states_first_read_under_no_grad_and_a_call_with_no_logits():
    pair = Pair(mesh(2), "llama")
    ids = tokens(2, 9)
    pair.reference.model(ids).last_hidden_state.sin().sum().backward()
    for context, options in (
        (torch.no_grad, {}),
        (torch.inference_mode, {"labels": ids}),
        (torch.no_grad, {"output_logits": False}),
    ):
        pair.model.zero_grad()
        out = pair.model(ids, **options)
        with context():
            assert out.last_hidden_state.shape == (2, 9, 72)
        with torch.profiler.profile(record_shapes=True) as backward:
            out.last_hidden_state.sin().sum().backward()
        pair.assert_same_gradients()
        shapes = [
            shape
            for event in backward.events()
            if event.name == "aten::mm"
            for shape in event.input_shapes
        ]
        assert shapes and not any(len(pair.model.head.own) in shape for shape in shapes)
    assert out.logits is None and "head logits" not in str(pair.model.program)
    with pytest.raises(ValueError, match="output_logits=True needs a call without labels"):
        pair.model(ids, labels=ids, output_logits=True)


@on_ranks(4)
def test_a_tp_group_with_different_batches():
    link = mesh(2)
    pair = Pair(link)
    ids = tokens(2, 9)
    odd = rank() == 3
    stack = dt.nn.Stack([dt.nn.MLP(16)], link)
    x = same_normal(2, 9, 16)
    mask = torch.ones(2, 9)
    pair.model(ids, labels=ids)
    for module, good, bad in [
        (pair.model, {"input_ids": ids, "labels": ids}, {"input_ids": ids.flip(0)}),
        (
            pair.model,
            {"input_ids": ids, "labels": ids},
            {"labels": ids.index_fill(1, torch.tensor(8), -100)},
        ),
        (pair.model, {"input_ids": ids}, {"input_ids": ids[:1]}),
        (pair.model, {"input_ids": ids}, {"attention_mask": mask.tril(7)}),
        (stack, {"x": x}, {"x": x.flip(0)}),
        (stack, {"x": x}, {"x": x.view(1, 18, 16)}),
        (stack, {"x": x, "attention_mask": mask}, {"attention_mask": mask.tril(7)}),
    ]:
        with pytest.raises(ValueError, match="the ranks of a tp group got different batches"):
            module(**good | (bad if odd else {}))
    # Rounding is no difference.
    assert_close(stack(x.bfloat16().float() if odd else x), stack(x), 1e-2)


@on_ranks(2)
def test_replicas_with_different_numbers_of_batches(tmp_path):
    link = mesh(1)
    pair = Pair(link)
    model = pair.model
    optimizer = dt.ShardedOptimizer(model, SGD)
    pair.backward()
    optimizer.step()
    for instead, activity in [
        (optimizer.step, "the optimizer's step"),
        (partial(dt.full_state_dict, model), "a read of the weights"),
        (partial(dt.full_gradients, model), "a read of the weights"),
        (partial(model.save_pretrained, tmp_path), "a save"),
        (partial(dt.save_checkpoint, tmp_path, model, optimizer), "a save"),
        (partial(dt.load_checkpoint, tmp_path, model, optimizer), "a load"),
        (model.no_sync()(pair.loss), "a forward pass inside no_sync"),
    ]:
        with pytest.raises(
            ValueError, match=f"with labels while another is in {activity}.* as many batches"
        ):
            instead() if rank() else pair.loss()
    pair.step()
    pair = Pair(link)
    if rank() == 0:  # The other replica has run out, and ends.
        with pytest.raises(
            RuntimeError, match=r"a dp replica did not join a forward pass .* as many batches"
        ):
            pair.loss()


@on_ranks(2)
def test_a_bad_token_without_labels():
    pair = Pair(mesh(1))
    ids = tokens(1, 9)
    with pytest.raises(ValueError, match=f"token id {VOCABULARY} "):
        pair.model(ids.index_fill(1, torch.tensor(2), VOCABULARY) if rank() else ids)
    # A replica may still make these alone.
    for context in (torch.no_grad, pair.model.no_sync) if rank() else ():
        with context():
            assert_close(pair.model(ids).logits, pair.reference(ids).logits, 1e-4)


@on_ranks(4)
def test_ddp_may_span_replicas_but_not_a_tp_group():
    link = mesh(2)
    pair = Pair(link)
    for module in pair.model, nn.Sequential(nn.Linear(2, 2), pair.model):
        with pytest.raises(
            ValueError, match=r"DistributedDataParallel over ranks \[0, 1, 2, 3\] would take"
        ):
            DistributedDataParallel(module)
    pair.step()
    pair.model = DistributedDataParallel(
        ours_like(pair.reference, link["tp"].get_group()), process_group=link["dp"].get_group()
    )
    pair.backward()
    assert_same_tensors(dt.full_gradients(pair.model.module), gradients_of(pair.reference))


@on_ranks(2)
def test_changes_to_the_module_tree():
    def wrap(layer):  # as peft does for target_parameters
        layer["mlp"] = nn.ModuleDict({"base_layer": layer["mlp"], "lora_A": nn.Linear(48, 2)})

    link = mesh(2)
    for change, message in [
        (lambda layer: layer.pop("mlp"), r"layers\.0\.mlp was replaced, added or removed"),
        (wrap, r"layers\.0\.mlp was wrapped.* peft"),
        (
            lambda layer: parametrizations.weight_norm(layer["mlp"], "in_weight"),
            r"mlp\.in_weight is no longer a parameter",
        ),
        (
            lambda layer: setattr(
                layer["mlp"], "in_weight", nn.Parameter(layer["mlp"].in_weight[1:])
            ),
            "no longer",
        ),
        (
            lambda layer: setattr(layer["mlp"], "gain", nn.Parameter(torch.ones(2))),
            r"mlp\.gain would never be trained",
        ),
    ]:
        pair = Pair(link)
        pair.loss()
        change(pair.model.layers[0])
        with pytest.raises((RuntimeError, ValueError), match=message):
            pair.loss()
    pair = Pair(link)
    pair.loss()
    layer = pair.model.layers[0]
    pair.model.layers[0] = nn.Sequential(layer)
    with pytest.warns(UserWarning, match=r"the wrapper around layers\.0 does nothing"):
        pair.loss()
    pair.model.layers[0] = layer
    layer["mlp"].in_weight = nn.Parameter(layer["mlp"].in_weight + 0)
    pair.backward()
    pair.assert_same_gradients()
    pair = Pair(link)
    # One's own parts beside ours are fine.
    pair.model.value = pair.model.head.value = nn.Linear(48, 1)
    pair.model.value(pair.model(pair.ids()).last_hidden_state).sum().backward()
    assert pair.model.value.weight.grad.any() and pair.model.embedding.weight.grad.any()


class Momentum8bit(torch.optim.Optimizer):
    """Keeps state as bitsandbytes does: codes, block scales and a table, but for small tensors."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                momentum = p.grad + 0.9 * state.get("state1", 0) * state.get("absmax1", 1)
                state.update(state1=momentum, step=state.get("step", 0) + 1)
                if p.numel() > 1000:
                    scale = momentum.abs().max().clamp(min=1e-9).view(1) / 127
                    state.update(
                        state1=(momentum / scale).to(torch.int8),
                        absmax1=scale,
                        qmap1=torch.arange(256.0),
                    )
                p -= group["lr"] * momentum


@on_ranks(4)
def test_an_8_bit_optimizer_saves_and_resumes_at_its_own_layout(tmp_path):
    same = mesh(2)
    other = mesh(4)
    for name, make in (
        ("sharded", dt.ShardedOptimizer),
        ("plain", lambda m, kind, lr: kind(m.parameters(), lr)),
    ):
        pairs = [Pair(link) for link in (same, same, other)]
        first, resumed, moved = (make(pair.model, Momentum8bit, lr=0.1) for pair in pairs)
        pairs[0].loss().backward()
        first.step()
        dt.save_checkpoint(tmp_path / name, pairs[0].model, first)
        dt.load_checkpoint(tmp_path / name, pairs[1].model, resumed)
        with pytest.raises(
            ValueError, match=r"Momentum8bit .* loads only at the layout that saved it"
        ):
            dt.load_checkpoint(tmp_path / name, pairs[2].model, moved)
        dt.load_checkpoint(tmp_path / name, pairs[2].model)
        assert_same_tensors(*(dt.full_state_dict(pair.model) for pair in pairs[1:]), 1e-9)
        for pair, optimizer in zip(pairs, (first, resumed), strict=False):
            optimizer.zero_grad()
            pair.loss(1).backward()
            optimizer.step()
        assert_same_tensors(*(dt.full_state_dict(pair.model) for pair in pairs[:2]), 1e-9)
    resumed.load_state_dict(gathered(first.state_dict())[rank() ^ 1])
    with pytest.raises(ValueError, match="another rank's state"):
        resumed.step()


@pytest.mark.gpu
@on_ranks(2)
def test_a_new_group_after_ranks_made_different_numbers_of_graphs():
    mesh()
    model = nn.Linear(2, 2).cuda()
    steps = []
    for _ in range(1 + 2 * rank()):
        steps.append(Graphed(lambda x: model(x).sum()))
        for x in torch.ones(3, 2, device="cuda"):
            steps[-1](x)
    assert all(step.captured for step in steps)
    group = dist.new_group([0, 1], use_local_synchronization=True)
    assert (
        len({*gathered(group.group_name)}) == 1
        and Collectives(group).all_reduce(torch.ones(())) == 2
    )


@pytest.mark.parametrize("backend", [None, "cpu:gloo"])
@on_ranks(2)
def test_a_process_group_whose_back_end_has_another_name(backend):
    dist.init_process_group(backend if backend or not torch.cuda.is_available() else "gloo")
    ranks = ranks_of(dt.init(2))
    assert (ranks.device.type, backend_of(None, "cpu"), ranks.tp.nccl) == ("cpu", "gloo", False)
    pair = Pair(ranks)
    pair.backward()
    pair.assert_same_gradients()
    # What torch reports on a GPU machine, for these names and for none.
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("NCCL_LAUNCH_ORDER_IMPLICIT", raising=False)
        for config in "cuda:nccl", "cpu:gloo,cuda:nccl":
            patch.setattr(dist, "get_backend_config", lambda group, config=config: config)
            assert Ranks(ranks.tp, ranks.tp, torch.device("cuda")).data_lane == COMM


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "cpu:gloo,cuda:nccl"])
@on_ranks(1)
def test_nccl_is_seen_under_another_name(backend):
    dist.init_process_group(backend)
    ranks = ranks_of(dt.init())
    assert ranks.device.type == "cuda" and backend_of(ranks.tp.group, "cuda") == "nccl"
