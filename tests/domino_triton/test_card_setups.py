"""What a card's driver, allocator and libraries may be like, and what else may run beside us."""

import gc
import itertools
import os
import subprocess
import sys
import warnings

import pytest
import torch
import triton

import domino_triton as dt
from domino_triton.kernels import builds
from domino_triton.planning import program
from domino_triton.scheduler.plan import Step
from tests.command import ROOT
from tests.domino_triton.test_plain_loop import SGD, SMALL, assert_as_launched, batches, small_model
from tests.domino_triton.test_replays import gpu_ranks
from tests.ranks import gathered, on_ranks, rank
from tests.reference import assert_parity, ours_like, ragged_batch, reference_model, tokens

pytestmark = pytest.mark.gpu


def counts():
    from tests.softcard.work import counts

    return counts


@pytest.mark.softcard
@on_ranks(1)
def test_a_driver_before_12_3_loads_no_kernel_in_a_capture():
    os.environ["SOFTCARD_DRIVER"] = "12020"
    ranks = gpu_ranks(1)
    model = small_model(ranks, "mistral")
    optimizer = dt.ShardedOptimizer(model)
    ids = tokens(2, 16).cuda()

    @dt.graphed
    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    for _ in range(4):
        step()
    assert step.replays == 2
    reference = reference_model("mistral", num_hidden_layers=1)
    model = ours_like(reference, ranks, overlap=dt.Overlap(3))
    replayed = []
    for lengths in (
        [30, 15],
        [30, 15],
        [40, 20],
        [40, 20],
    ):
        # Only chunks of the first size are multiples of 16 rows.
        assert_parity(model, reference, ragged_batch(lengths))
        replayed.append(model.engine.replays.replayed)
    assert replayed == [0, 1, 1, 2]


@on_ranks(1)
def test_tritons_interpreter_is_refused():
    model = small_model(gpu_ranks(1))
    os.environ["TRITON_INTERPRET"] = "1"
    with pytest.raises(ValueError, match="TRITON_INTERPRET is set"):
        model(**ragged_batch([5, 9]))


LOOP = """
import domino_triton as dt
from tests.reference import assert_parity, ours_like, ragged_batch, reference_model

model = ours_like(reference := reference_model("mistral", num_hidden_layers=1), dt.init(1))
for _ in range(3):
    assert_parity(model, reference, ragged_batch([5, 9]))
assert not model.engine.replays.captures
"""


def test_under_cuda_malloc_async_calls_are_launched_and_say_so():
    environment = os.environ | {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = subprocess.run(
        [sys.executable, "-c", LOOP], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert (
        done.returncode == 0 and "not replayed from graphs: under the allocator's" in done.stderr
    ), done.stderr


@pytest.mark.parametrize("whole_step", [False, True])
@on_ranks(1)
def test_replays_outlive_torch_compile_freeing_the_cublas_workspaces(whole_step):
    """mode="reduce-overhead" does that whenever it records.

    Whoever gets the memory next must keep what it wrote.
    """

    def job(model):
        def step(ids):
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        optimizer = dt.ShardedOptimizer(model, SGD)
        losses = []
        run = dt.graphed(step) if whole_step and model.graphs else step
        for number in range(8):
            losses.append(run(tokens(2, 16 + 8 * (number > 5 and not whole_step), number).cuda()))
            if number in (0, 3, 6):
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()
        assert (
            not model.graphs or (run.replays if whole_step else model.engine.replays.replayed) >= 6
        )
        return losses

    assert_as_launched(job, gpu_ranks(1), "mistral", overlap=dt.Overlap(2, kernels="vendor"))


@pytest.mark.softcard
@pytest.mark.main
@pytest.mark.parametrize("sharded", [True, False])
@on_ranks(4)
def test_the_dp_collectives_between_two_graphs_are_one_launch_and_all_replicas_group_them_alike(
    sharded,
):
    """One replica replays. The other was built with graphs=False."""

    def noting(step, buffers, perform=Step.perform):
        before = counts()["nccl launch"]
        perform(step, buffers)
        if step.op.uncaptured or step.op.name.startswith("segment"):
            ops.append((step.op.name, counts()["nccl launch"] - before))

    program.BUCKET_BYTES = 4000
    ranks = gpu_ranks(2)
    ops = []
    Step.perform = noting
    reference = reference_model("mistral", num_hidden_layers=4)
    model = ours_like(reference, ranks)
    model.graphs = ranks.dp.rank == 0
    optimizer = (
        dt.ShardedOptimizer(model, SGD, bucket_bytes=4000) if sharded else SGD(model.parameters())
    )
    theirs = SGD(reference.parameters())
    for number in range(3):
        ops.clear()
        loss = model(**ragged_batch([5, 9], number)).loss
        loss.backward()
        want = reference(**ragged_batch([5, 9], number)).loss
        want.backward()
        assert loss.item() == pytest.approx(want.item(), rel=1e-4)
        for each in optimizer, theirs:
            each.step()
            each.zero_grad()
    sent = [op for op in ops if not op[0].startswith("segment")]
    assert gathered(sent)[rank() % 2] == sent and {launches for _, launches in sent} == {1}
    if model.graphs:
        backward = [
            name.startswith("segment")
            for name, _ in ops[[name for name, _ in ops].index("segment 0", 3 * sharded + 1) :]
        ]
        gaps = [len(list(run)) for segment, run in itertools.groupby(backward) if not segment]
        assert len(gaps) > 3 and set(gaps[:-1]) == {1} and len(sent) <= 8 * (1 + sharded)


@pytest.mark.softcard
@pytest.mark.main
@on_ranks(2)
def test_a_first_run_is_quiet_and_makes_only_the_communicators_that_it_uses():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("error", FutureWarning)
        model = small_model(gpu_ranks(2), "mistral")
        model(**ragged_batch([5, 9])).loss.backward()
    assert counts()["communicator"] == 1


@pytest.mark.softcard
@pytest.mark.main
@on_ranks(2)
def test_a_hosts_ranks_divide_the_kernels_among_themselves_before_the_first_launch(tmp_path):
    def compiled(src, metadata, metadata_group, times, cache_hit):
        assert not gc.isenabled()  # A collection could break another thread's parsing.
        if not cache_hit:
            built.append((metadata["hash"], counts()["triton"]))

    triton.knobs.cache.dir = str(tmp_path)
    triton.knobs.compilation.listener = compiled
    built = []
    builds.cores_of_this_rank = lambda: 2
    gc.enable()
    model = dt.nn.Stack([dt.nn.MLP(32, 64)], gpu_ranks(2))
    gathered(None)
    model(torch.ones(1, 32, 32, device="cuda", requires_grad=True)).sum().backward()
    first, second = gathered(built)
    assert first and second and len({name for name, _ in first + second}) == len(first + second) > 6
    assert {launches for _, launches in built} == {0} and gc.isenabled()


@pytest.mark.softcard
@on_ranks(2)
def test_when_one_rank_is_short_of_memory_all_launch_until_it_has_room_again():
    def job(model):
        for number, batch in enumerate(itertools.islice(batches(ranks, SMALL), 20)):
            if 0 < number < 6 and rank():
                # A temporary that would not fit beside a pool and its reserve.
                torch.cuda.empty_cache()
                torch.empty(torch.cuda.mem_get_info()[0] - 2**30, dtype=torch.uint8, device="cuda")
            assert number > 6 or not model.engine.replays.replayed
            loss = model(**batch).loss
            loss.backward()
            yield loss

    ranks = gpu_ranks(2)
    assert assert_as_launched(job, ranks, "mistral").replayed >= 3
