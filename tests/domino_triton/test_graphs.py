"""Replayed steps against eager ones. On a CPU `graphed` only runs the step."""

import os
import time
import warnings
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

import domino_triton as dt
from domino_triton.profiling import measure, tracing
from domino_triton.scheduler.emulated import emulate
from domino_triton.scheduler.lanes import recording
from domino_triton.scheduler.links import PRESETS
from domino_triton.scheduler.plan import DATA
from tests import softcard
from tests.compare import assert_close
from tests.ranks import devices, mesh, on_ranks, rank
from tests.reference import assert_same_tensors, config_of, tokens


def training(link, sharded, dtype=torch.float32, micro_batches=1, optimizer=torch.optim.AdamW):
    config = config_of("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, n_layer=1)
    model = dt.from_config(config, link, dtype=dtype, graphs=False)
    options = {"lr": 1e-2} | (
        {"eps": 1e-4} if optimizer is not torch.optim.SGD else {"momentum": 0.5}
    )
    opt = (
        dt.ShardedOptimizer(model, optimizer, clip=1.0, **options)
        if sharded
        else optimizer(model.parameters(), **options)
    )

    def step(ids):
        opt.zero_grad()
        for part in ids.chunk(micro_batches):
            loss = model(part, labels=part).loss
            loss.backward()
        if not sharded:
            dt.clip_grad_norm_(model, 1.0)
        opt.step()
        return loss

    return model, opt, step


def run(link, device, wrap, batches, **options):
    torch.manual_seed(0)
    model, opt, step = training(link, **options)
    step = wrap(step)
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.7)
    losses = []
    for ids in batches:
        losses.append(step(ids.to(device)).detach())
        schedule.step()
    return step, torch.stack(losses), dt.full_state_dict(model)


@devices
@pytest.mark.parametrize(("tp", "dp", "sharded"), [(2, 1, False), (2, 2, True), (1, 2, False)])
@on_ranks(lambda p: p["tp"] * p["dp"])
def test_replays_equal_eager_steps_with_fresh_dropout_and_a_falling_rate(device, tp, dp, sharded):
    link = mesh(tp, device)
    batches = [tokens(2, 12, rank() // tp)] * 6
    _, want, weights = run(
        link, device, lambda step: step, batches, sharded=sharded, micro_batches=2
    )
    step, got, replayed = run(link, device, dt.graphed, batches, sharded=sharded, micro_batches=2)
    assert step.replays == (4 if device == "cuda" else 0)
    assert_close(got, want, 1e-4)
    assert_same_tensors(replayed, weights, 1e-3)
    began = time.monotonic()
    dist.destroy_process_group()
    assert time.monotonic() - began < 20 and not step.captured


@pytest.mark.gpu
@on_ranks(2)
def test_one_ranks_odd_batch_makes_all_run_eagerly():
    link = mesh(1, "cuda")
    batches = [tokens(2, 9 if (n, rank()) == (4, 1) else 12, n) for n in range(7)]
    _, want, weights = run(link, "cuda", lambda step: step, batches, sharded=True)
    with pytest.warns(UserWarning, match="ran eagerly"):
        step, got, replayed = run(link, "cuda", dt.graphed, batches, sharded=True)
    assert step.replays == 4
    assert_close(got, want, 1e-4)
    assert_same_tensors(replayed, weights, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("sharded", [False, True])
@on_ranks(2)
def test_no_host_sync_a_rate_of_zero_and_a_checkpoint_loaded_after_capture(sharded, tmp_path):
    model, opt, step = training(mesh(2, "cuda"), sharded, torch.bfloat16)
    step = dt.graphed(step)
    ids = tokens(2, 12).cuda()
    for _ in range(3):
        step(ids)
    dt.save_checkpoint(tmp_path, model, opt)
    torch.cuda.set_sync_debug_mode("error")
    want = [step(ids), step(ids), step.eagerly(ids)]
    torch.cuda.set_sync_debug_mode("default")
    dt.load_checkpoint(tmp_path, model, opt)
    assert torch.equal(torch.stack([step(ids) for _ in want]), torch.stack(want))
    before = dt.full_state_dict(model)
    opt.param_groups[0]["lr"] = 0.0
    step(ids)
    assert step.replays == 7 and all(
        torch.equal(t, before[name]) for name, t in dt.full_state_dict(model).items()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
@on_ranks(1)
def test_a_replay_skips_a_non_finite_step_and_halves_the_loss_scale(optimizer):
    model, opt, _ = training(mesh(1, "cuda"), True, torch.float16, optimizer=optimizer)
    opt.loss_scale.value.fill_(128)

    @dt.graphed
    def step(ids, factor):
        opt.scale(model(ids, labels=ids).loss * factor).backward()
        opt.step()

    ids = tokens(2, 12).cuda()
    one = torch.ones((), device="cuda")
    for _ in range(3):
        step(ids, one)
    before = dt.full_state_dict(model)
    step(ids, one * torch.inf)
    assert opt.skipped and opt.loss_scale.value == 64
    assert all(torch.equal(t, before[name]) for name, t in dt.full_state_dict(model).items())
    with pytest.warns(UserWarning, match="skipped"):
        step(ids, one)
    after = dt.full_state_dict(model)
    assert step.replays == 3 and not opt.skipped and all(t.isfinite().all() for t in after.values())
    assert not torch.equal(after["lm_head.weight"], before["lm_head.weight"])


@pytest.mark.parametrize("overlapped", [True, False])
@on_ranks(2)
def test_a_capture_right_after_a_save_still_overlaps_the_gather(overlapped):
    model = dt.from_config(config_of("llama"), mesh(1))
    ids = tokens(2, 12, rank())
    opt = dt.ShardedOptimizer(model, overlap_gather=overlapped)
    model(ids, labels=ids).loss.backward()
    opt.step()
    saved = dt.full_state_dict(model)
    opt.before_capture()
    with recording() as ran:
        model(ids)
    assert any(op.lane == DATA and op.collective for op in ran) == overlapped
    assert all(
        torch.equal(tensor, saved[name]) for name, tensor in dt.full_state_dict(model).items()
    )


@devices
@on_ranks(1)
def test_nothing_is_captured_while_every_step_so_far_was_skipped(device):
    """As in fp16, until the loss scale has come down.

    torch's own step would make its state in the capture.
    """
    warnings.simplefilter("ignore")
    model, opt, _ = training(mesh(1, device), True, optimizer=torch.optim.SGD)

    @dt.graphed
    def step(ids, factor):
        (model(ids, labels=ids).loss * factor).backward()
        opt.step()

    ids = tokens(2, 12).to(device)
    one = torch.ones((), device=device)
    states = []
    for factor in [one * torch.inf] * 4 + [one] * 4:
        step(ids, factor)
        states.append(opt.graph_state())
    assert [a == b for a, b in pairwise(states)] == [False] * 4 + [True] * 3
    assert step.replays == (2 if device == "cuda" else 0) and not opt.skipped


@pytest.mark.gpu
@on_ranks(1)
def test_our_adam_is_captured_while_its_steps_are_still_skipped():
    """It makes its state at the first step whatever the gradient, and skips on the device."""

    def step(ids, factor):
        (model(ids, labels=ids, dropout_key=1).loss * factor).backward()
        opt.step()

    warnings.simplefilter("ignore")
    link = mesh(1, "cuda")
    ids = tokens(2, 12).cuda()
    one = torch.ones((), device="cuda")
    weights = []
    graphed = dt.graphed(step)
    for run, skips in (step, 0), (graphed, 4):
        torch.manual_seed(0)
        model, opt, _ = training(link, True)
        for factor in [one * torch.inf] * skips + [one] * 2:
            run(ids, factor)
        weights.append(dt.full_state_dict(model))
    assert graphed.replays == 4
    assert_same_tensors(*weights)


@pytest.mark.gpu
@on_ranks(1)
def test_replayed_micro_batches_accumulate_into_grad():
    warnings.simplefilter("ignore")
    model = dt.from_config(config_of("llama"), mesh(1, "cuda"))
    ids = tokens(8, 12).cuda()
    step = dt.graphed(lambda part: model(part, labels=part, num_items_in_batch=88).loss.backward())
    for _ in range(3):
        model.zero_grad()
        for part in ids.chunk(4):
            step(part)
    got = dt.full_gradients(model)
    model.zero_grad()
    model(ids, labels=ids).loss.backward()
    assert step.replays >= 7
    assert_same_tensors(got, dt.full_gradients(model))


@pytest.mark.gpu
@on_ranks(2)
def test_a_bad_token_in_a_replay_is_named_on_every_rank():
    warnings.simplefilter("ignore")
    model, _, step = training(mesh(1, "cuda"), True)
    step = dt.graphed(step)
    ids = tokens(2, 12).cuda()
    for _ in range(3):
        step(ids)
    assert step(ids.masked_fill(ids == ids[0, 0], 999) if rank() else ids).isnan()
    with pytest.raises(ValueError, match="token id 999"):
        step(ids)
    assert all(tensor.isfinite().all() for tensor in dt.full_state_dict(model).values())


@pytest.mark.gpu
@on_ranks(1)
def test_a_scheduler_inside_the_step_is_refused():
    _, opt, step = training(mesh(1, "cuda"), False)
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    with pytest.raises(RuntimeError, match="step the scheduler outside"):
        dt.graphed(lambda ids: (step(ids), schedule.step()))(tokens(2, 12))


@pytest.mark.parametrize("recompute", ["off", "sublayers"])
@on_ranks(4)
def test_the_overlap_check_blocks_with_the_steps_own_ops_and_buffers(recompute):
    model = dt.from_config(config_of("llama"), mesh(4), recompute=recompute)
    ids = tokens(2, 32)
    programs = []
    for context in nullcontext(), measure._requesting(measure._BLOCKING):
        with context:
            model(ids, labels=ids).loss.backward()
        programs.append(model.program)
    assert [program.lanes.blocking for program in programs] == [False, True]
    assert str(programs[0]) == str(programs[1]) and programs[0].saved == programs[1].saved


@pytest.mark.gpu
@on_ranks(1)
def test_the_overlap_check_takes_a_steps_memory_and_outlives_a_blind_profiler():
    os.environ["SOFTCARD_VALUES"] = "0"
    emulate(8, PRESETS["nvlink-ring"])
    options = {
        "dtype": torch.bfloat16,
        "recompute": "sublayers",
        "graphs": False,
        "num_hidden_layers": 8,
    }
    model = dt.from_config("tiny", dt.init(8), **options)
    ids = tokens(256, 1024).cuda() % 32

    def step():
        model.zero_grad()
        model(ids, labels=ids).loss.backward()

    def peak(call):
        torch.cuda.reset_peak_memory_stats()
        return call(), torch.cuda.max_memory_allocated()

    step()
    (_, ours) = peak(step)
    (report, checks) = peak(lambda: dt.measure_overlap(dt.graphed(step)))
    assert (
        softcard.active() or report.collective_ms > 0
    ) and checks <= 1.02 * ours + 2**27  # cuBLAS's workspaces
    tracing.trace = lambda call: [call()][:0]
    assert "not available" in str(dt.measure_overlap(dt.graphed(step)))
