"""Our layers as stages of `torch.distributed.pipelining`."""

import runpy

import pytest
import torch
from torch import nn
from torch.distributed import pipelining

import domino_triton as dt
from domino_triton.scheduler.collectives import Collectives
from domino_triton.sharding.ranks import Ranks
from tests.command import ROOT
from tests.compare import assert_close
from tests.ranks import gathered, on_ranks


def in_one_process(example, model):
    """Both stages with no tp, on the whole batch at once. Returns this stage's gradients, the norm of all, the loss."""
    alone = Ranks(Collectives(None), Collectives(None), torch.device("cpu"))
    whole = nn.Sequential(*(example["make_stage"](number, alone) for number in range(2)))
    for stage, weights in zip(whole, gathered(dt.full_state_dict(model))[::2], strict=True):
        dt.load_full_state_dict(stage, weights)
    (loss := example["loss_of"](whole(example["ids"][:, :-1]), example["ids"][:, 1:])).backward()
    norm = torch.cat([p.grad.flatten() for p in whole.parameters()]).norm()
    return dt.full_gradients(whole[example["number"]]), norm, loss


def assert_same(got, want, tolerance=1e-4):
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], tolerance, name, floor=1e-4)


@pytest.mark.slow
@on_ranks(4)
def test_the_example_at_pp_2_and_tp_2_has_the_gradients_of_one_process(tmp_path):
    torch.distributed.init_process_group("gloo")
    example = runpy.run_path(ROOT / "examples/pipeline.py")
    model, optimizer, number = example["model"], example["optimizer"], example["number"]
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

    # GPipe has all four forwards in flight before any backward. A first step also has torch's trial of the stages.
    mesh, ids = example["mesh"], example["ids"]
    for given, sharded in (mesh["tp"], False), (mesh, True), (mesh, False):
        model = example["make_stage"](number, given)
        optimizer = dt.ShardedOptimizer(model) if sharded else None
        stage = pipelining.PipelineStage(
            model, number, 2, torch.device("cpu"), group=mesh["pp"].get_group()
        )
        gradients, norm, _ = in_one_process(example, model)
        schedule = pipelining.ScheduleGPipe(stage, 4, example["loss_of"])
        schedule.step(target=ids[:, 1:]) if number else schedule.step(ids[:, :-1])
        assert_same(dt.full_gradients(model), gradients)
    assert dt.clip_grad_norm_(model, 1.0).item() == pytest.approx(norm.item(), rel=1e-4)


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
