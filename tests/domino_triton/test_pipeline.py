"""Our layers as stages of `torch.distributed.pipelining`."""

import runpy

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.utils.checkpoint import checkpoint

import domino_triton as dt
from domino_triton.scheduler.collectives import Collectives
from domino_triton.sharding.ranks import Ranks
from tests.command import ROOT
from tests.compare import assert_close
from tests.ranks import gathered, on_ranks, rank

CPU = torch.device("cpu")


def alone():
    return Ranks(Collectives(None), Collectives(None), CPU)


def in_one_process(example, model):
    """Runs both stages with no tp, on the whole batch at once.

    Returns this stage's gradients, the norm of all, and the loss.
    """
    whole = nn.Sequential(*(example["make_stage"](number, alone()) for number in range(2)))
    for stage, weights in zip(whole, gathered(dt.full_state_dict(model))[::2], strict=True):
        dt.load_full_state_dict(stage, weights)
    ids = example["ids"]
    loss = example["loss_of"](whole(ids[:, :-1]), ids[:, 1:])
    loss.backward()
    norm = torch.cat([p.grad.flatten() for p in whole.parameters()]).norm()
    return dt.full_gradients(whole[example["number"]]), norm, loss


def assert_same(got, want, tolerance=1e-4):
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], tolerance, name, floor=1e-4)


def fill_trial_inputs_with_junk():
    """Makes the memory that torch leaves uninitialised differ between ranks, as it only may."""
    meta = getattr(pipelining._utils, "_TensorMeta", None)
    if meta is None:  # torch 2.11 uses zeros.
        return
    plain = meta.to_tensor

    def to_tensor(self, device):
        tensor = plain(self, device)
        tensor.detach().fill_(1000 * rank())
        return tensor

    meta.to_tensor = to_tensor


class UsersStage(pipelining.PipelineStage):
    """It leaves the gradients twice as large."""

    def scale_grads(self, grad_scale_factor):
        super().scale_grads(grad_scale_factor // 2)


class Recomputed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


@pytest.mark.slow
@on_ranks(4)
def test_the_example_at_pp_2_and_tp_2_has_the_gradients_of_one_process(tmp_path):
    torch.distributed.init_process_group("gloo")
    fill_trial_inputs_with_junk()
    example = runpy.run_path(ROOT / "examples/pipeline.py")
    model = example["model"]
    optimizer = example["optimizer"]
    number = example["number"]
    assert number == 0 or example["losses"][-1] < example["losses"][0] / 2
    gradients, norm, loss = in_one_process(example, model)
    losses = example["forward_and_backward"]()
    assert_same(dt.full_gradients(model), gradients)
    assert number == 0 or torch.stack(losses).mean().item() == pytest.approx(loss.item(), rel=1e-5)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-4)

    def after_a_step():
        example["forward_and_backward"]()
        optimizer.step()
        return dt.full_state_dict(model)

    dt.save_checkpoint(tmp_path, model, optimizer)
    want = after_a_step()
    dt.load_checkpoint(tmp_path, model, optimizer)
    assert_same(after_a_step(), want, 1e-6)

    # GPipe has all four forward passes in flight before any backward pass. A first step also has
    # torch's trial of the stages.
    mesh = example["mesh"]
    ids = example["ids"]
    for kind, given, sharded, recomputed in [
        (pipelining.PipelineStage, mesh["tp"], False, False),
        (pipelining.PipelineStage, mesh, True, False),
        (pipelining.PipelineStage, mesh, True, True),
        (dt.PipelineStage, mesh, False, False),
    ]:
        model = example["make_stage"](number, given)
        optimizer = dt.ShardedOptimizer(model) if sharded else None
        module = Recomputed(model) if recomputed else model
        stage = kind(module, number, 2, CPU, group=mesh["pp"].get_group())
        gradients, norm, _ = in_one_process(example, model)
        schedule = pipelining.ScheduleGPipe(stage, 4, example["loss_of"])
        if number == 0:
            schedule.step(ids[:, :-1].contiguous())
        else:
            schedule.step(target=ids[:, 1:])
        assert_same(dt.full_gradients(model), gradients)
    assert dt.clip_grad_norm_(model, 1.0).item() == pytest.approx(norm.item(), rel=1e-4)


@on_ranks(2)
def test_every_kind_of_stage_scales_a_sharded_optimizers_gradients():
    def make_stack(number, mesh):
        return dt.nn.Stack([dt.nn.MLP(16)], mesh, seed=number)

    mesh = dt.init(pp=2, device="cpu")
    classes = pipelining.PipelineStage.__mro__
    before = [dict(vars(each)) for each in classes]
    x, target = torch.randn(2, 4, 3, 16, generator=torch.Generator().manual_seed(0))
    whole = nn.Sequential(make_stack(0, alone()), make_stack(1, alone()))
    nn.functional.mse_loss(whole(x), target).backward()
    want = dt.full_gradients(whole[rank()])

    for kind, factor in (dt.PipelineStage, 1), (pipelining.PipelineStage, 1), (UsersStage, 2):
        stack = make_stack(rank(), mesh)
        stage = kind(stack, rank(), 2, CPU, group=mesh["pp"].get_group())
        optimizer = dt.ShardedOptimizer(stack)
        schedule = pipelining.Schedule1F1B(stage, 4, nn.functional.mse_loss)
        for _ in range(2):
            optimizer.zero_grad()
            if stage.is_first:
                schedule.step(x)
            else:
                schedule.step(target=target)
            got = dt.full_gradients(stack)
            assert_same({name: each / factor for name, each in got.items()}, want)
        assert type(stage) is kind
    assert [dict(vars(each)) for each in classes] == before


@on_ranks(2)
def test_what_a_pipeline_cannot_do_is_refused(tmp_path):
    with pytest.raises(ValueError, match="pp=3 does not divide this job's 2"):
        dt.init(pp=3, device="cpu")
    with pytest.raises(ValueError, match="tp=2 does not divide a stage's 1"):
        dt.init(2, pp=2, device="cpu")
    mesh = dt.init(pp=2, device="cpu")
    with pytest.raises(ValueError, match="cannot be one of pp=2 stages"):
        dt.from_config("tiny", mesh)
    stack = dt.nn.Stack([dt.nn.MLP(16)], mesh)
    dt.save_checkpoint(tmp_path / "stages", stack)
    with pytest.raises(ValueError, match=r"has 2 pipeline stage\(s\), and this job 1"):
        dt.load_checkpoint(tmp_path / "stages", dt.nn.Stack([dt.nn.MLP(16)], dt.init(device="cpu")))
    with pytest.raises(ValueError, match="give the layers the whole mesh"):
        dt.save_checkpoint(tmp_path / "unknown", dt.nn.Stack([dt.nn.MLP(16)], mesh["tp"]))


@pytest.mark.gpu
@on_ranks(2)
def test_a_graphed_step_of_a_stage_is_refused():
    step = dt.graphed(dt.nn.Stack([dt.nn.MLP(16)], dt.init(pp=2, share_gpu=True)))
    with pytest.raises(ValueError, match="does not capture a pipeline's step"):
        step(torch.ones(1, 2, 16, device="cuda"))
