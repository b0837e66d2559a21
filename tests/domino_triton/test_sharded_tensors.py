"""Whatever torch operation is drawn, sharded tensors give the whole tensors' result, or refuse."""

import copy
import random

import pytest
import torch

import domino_triton as dt
from domino_triton.sharding.operators import Kind, aten, describe
from domino_triton.sharding.sharded_tensor import WholeTensor
from tests.pairs import Pair
from tests.ranks import gathered, mesh, on_ranks

REFUSALS = "in place; use the form that returns|is sharded, so no memory"
# Tensor's methods that are about the object, its memory or autograd, or whose result is undefined.
NOT_ABOUT_VALUES = (
    "backward cuda ipu mtia xpu pin_memory share_memory_ record_stream register requires_grad_ "
    "retain_grad is_shared is_set_to storage untyped_storage data_ptr const_data_ptr to_mkldnn "
    "new_empty new_tensor module_load apply_ map_ map2_ rename dim_order volatile put index_put "
    "resize set_ as_subclass detach_ as_strided slice_inverse"
)
RANDOM = (
    "bernoulli cauchy_ exponential_ geometric_ log_normal_ multinomial normal_ random_ uniform_"
)
METHODS = [
    name
    for name in dir(torch.Tensor)
    if not name.startswith(("_", *NOT_ABOUT_VALUES.split(), *RANDOM.split()))
    and callable(getattr(torch.Tensor, name))
    and name != "new"
]
FOR_LISTS = [name for name in dir(torch) if name.startswith("_foreach_")]
INDICES = [0, -1, slice(-2, None), slice(1, None, 3), (..., 2), [3, 1], None]


def whole(value):
    if isinstance(value, WholeTensor):
        return value.whole().detach().clone()
    if isinstance(value, list | tuple):
        return [whole(each) for each in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def pools(link, sharded, shard_weights):
    """For each parameter, tensors of its shape: itself, its gradient and optimizer state."""
    pair = Pair(link, shard_weights=shard_weights)
    model = pair.model
    optimizer = torch.optim.AdamW(model.parameters())
    if sharded:
        keep = dt.ShardedOptimizer(model)
    pair.loss().backward()
    optimizer.step()
    if sharded:
        keep.step()  # This leaves the weights to be gathered.
        with model.no_sync():
            pair.loss().backward()
        pair.loss().backward()
    found = [[p, p.grad, optimizer.state[p]["exp_avg"]] for p in model.parameters()]
    # `whole` is the measure below, so it is itself checked against the export's tensors.
    names = dt.full_state_dict(model)
    for parameter, *_ in found:
        parts = [names[name] for name in parameter.shard.layout.names]
        assert torch.equal(whole(parameter), torch.cat(parts, parameter.placement.dim))
    return found


def draw_operation(draw):
    """Returns a name, and a function of three tensors of one shape and a plain row."""
    arguments = draw.choice(["", "", "b", "b", "r", "bc", "2", "0", "b2", "m2", "10", "r2"])

    def operands(b, c, row):
        values = {"b": b, "c": c, "r": row, "m": b > 0, "2": 2, "1": 1, "0": 0}
        return [values[letter] for letter in arguments]

    index = draw.choice(INDICES)
    style = draw.choice(["method"] * 6 + ["view", "view", "lists", "assign"])
    name = draw.choice(FOR_LISTS if style == "lists" else METHODS)

    def run(a, b, c, row):
        if style == "lists":
            lists = [[x] if isinstance(x, torch.Tensor) else x for x in operands(b, c, row)]
            return getattr(torch, name)([a], *lists)
        if style == "assign":
            a[b > 0 if index is None else index] = 0.5 if index is None else c[index].clone()
            return None
        if style == "view":
            return getattr(a[index], name)(*operands(b[index], c[index], row))
        return getattr(a, name)(*operands(b, c, row))

    return f"{style} {name}({arguments}) at {index}", run


def assert_same(got, want, what):
    got, want = whole(got), whole(want)
    if isinstance(want, list):
        assert len(got) == len(want), what
        for each in zip(got, want, strict=True):
            assert_same(*each, what)
    elif isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5, equal_nan=True, msg=what)
    else:
        assert repr(got) == repr(want), what


@pytest.mark.parametrize(
    ("tp", "sharded", "shard_weights"), [(3, False, False), (2, True, False), (2, False, True)]
)
@on_ranks(lambda p: 3 if p["tp"] == 3 else 4)
@pytest.mark.filterwarnings("ignore")
def test_drawn_operations(tp, sharded, shard_weights):
    tensors = pools(mesh(tp), sharded, shard_weights)
    draw = random.Random(tp + 10 * sharded)
    checked = 0
    while checked < 150:
        pool = draw.choice(tensors)
        ours = draw.sample(pool, 3)
        what, run = draw_operation(draw)
        generator = torch.Generator().manual_seed(checked)
        shape = ours[0].shape
        plain = [torch.rand(shape, generator=generator) * 1.8 - 0.9 for _ in ours]
        row = torch.rand(shape[-1], generator=generator)
        start = copy.deepcopy(plain)
        try:
            want = run(*plain, row)
        except Exception:  # torch itself takes no such arguments.
            continue
        with draw.choice([torch.no_grad, torch.no_grad, torch.inference_mode])():
            for tensor, values in zip(ours, start, strict=True):
                tensor.copy_(values)
            try:
                got = run(*ours, row)
            except RuntimeError as error:
                assert any(each in str(error) for each in REFUSALS.split("|")), (what, error)
                assert_same(ours, start, what)
                continue
            assert_same([got, *ours], [want, *plain], what)
        checked += 1


def test_every_operator_that_is_taken_for_element_wise_is():
    """On plain tensors, a part of the result must follow from the same part of the operands."""
    operands = torch.rand(3, 4, 6, generator=torch.Generator().manual_seed(0)) + 0.1
    tried = 0
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if not name.startswith("aten::") or not hasattr(aten, packet) or "empty" in packet:
            continue
        func = getattr(getattr(aten, packet), overload or "default")
        if describe(func).kind is not Kind.ELEMENT_WISE:
            continue

        def run(tensors, func=func):
            fresh = iter(tensors.clone())
            makers = {"Tensor": lambda: next(fresh), "List[Tensor]": lambda: [next(fresh)]}
            needed = [each for each in func._schema.arguments if not each.has_default_value()]
            values = [makers.get(str(each.type), lambda: 2)() for each in needed]
            result = func(*values) or values[0] if not func._schema.returns else func(*values)
            return result[0] if isinstance(result, list | tuple) else result

        try:
            want = run(operands)
        except Exception:  # It takes other arguments than these.
            continue
        assert isinstance(want, torch.Tensor), name
        tried += 1
        got = run(operands.flatten(1)[:, 5:14])
        torch.testing.assert_close(got, want.flatten()[5:14], equal_nan=True, msg=name)
    assert tried > 400


@on_ranks(3)
def test_reductions_count_a_shared_kv_head_once_and_move_no_weights():
    pair = Pair(mesh(3))
    weight = pair.model.layers[0]["attention"].in_weight.detach()
    want = whole(weight)
    assert sum(gathered(weight.local.numel())) > want.numel()
    type(weight.shard.layout).gather = None
    for reduce in (
        torch.sum,
        torch.mean,
        torch.max,
        torch.min,
        torch.norm,
        lambda x: x.norm(1),
        lambda x: x.norm(torch.inf),
        lambda x: (x > 0.3).any(),
        lambda x: x.isfinite().all(),
        lambda x: torch._foreach_norm([x, torch.ones(2)]),
    ):
        assert_same(reduce(weight), reduce(want), "a reduction")
