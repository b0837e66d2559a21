"""Losses and gradients against transformers, under every plan."""

import os
from dataclasses import replace
from itertools import cycle

import pytest
import torch

import domino_triton as dt
from domino_triton.planning.overlap import BLOCKING, DOMINO
from domino_triton.scheduler.plan import COMM, MAIN, SECOND, Plan
from domino_triton.tuning.kernel_checks import KERNELS
from tests.compare import assert_close
from tests.ranks import devices, late, mesh, on_ranks
from tests.reference import (
    BLOCKS,
    FAMILIES,
    FIRST_FAMILIES,
    assert_parity,
    assert_same_tensors,
    config_of,
    gradients_of,
    ours_like,
    padded_batch,
    reference_model,
    tokens,
)

OTHER_FAMILIES = [family for family in FAMILIES if family not in FIRST_FAMILIES + BLOCKS]


@pytest.mark.parametrize(
    ("tp", "families"),
    [
        pytest.param(1, FIRST_FAMILIES + BLOCKS, id="1"),
        pytest.param(2, FIRST_FAMILIES + BLOCKS, id="2"),
        pytest.param(2, OTHER_FAMILIES, id="2-others", marks=pytest.mark.slow),
        pytest.param(3, FIRST_FAMILIES + BLOCKS, id="3", marks=pytest.mark.slow),
        pytest.param(4, FIRST_FAMILIES + BLOCKS[4:7], id="4", marks=pytest.mark.slow),
    ],
)
@on_ranks(lambda p: p["tp"])
def test_every_family_at_one_to_four_chunks(tp, families):
    plain = mesh()
    for number, family in enumerate(families):
        reference = reference_model(family)
        for chunks in (1, 2, 3, 4) if family in FIRST_FAMILIES else [1 + (number + tp) % 4]:
            link = late(plain, 0.0003) if (tp + chunks) % 2 else plain
            assert_parity(
                ours_like(reference, link, overlap=dt.Overlap(chunks)), reference, padded_batch()
            )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 6e-2)], ids=str
)
@pytest.mark.parametrize(
    ("family", "tp", "chunks"),
    [
        *zip(FIRST_FAMILIES + BLOCKS, cycle((2, 2, 4, 1, 3)), cycle((2, 3, 2, 4, 1))),
        ("qwen3_next", 3, 2),
    ],
)
@on_ranks(lambda p: p["tp"])
def test_every_family_on_nccl(family, tp, chunks, dtype, tolerance):
    # With every expert chosen, rounding cannot send a token elsewhere.
    changes = (
        {"num_experts_per_tok": 5}
        if "num_experts" in FAMILIES[family] and dtype != torch.float32
        else {}
    )
    if dtype != torch.float32:
        # On these, transformers' own bf16 gradients are off by 7%, 27% and 8%.
        tolerance = {"gemma2": 0.1, "gemma3_text": 0.2, "qwen3_next": 0.1}.get(family, tolerance)
    reference = reference_model(family, **changes).to(dtype).float()
    plain = mesh(device="cuda")
    link = late(plain) if dtype == torch.float32 else plain
    model = ours_like(reference, link, overlap=dt.Overlap(chunks), dtype=dtype)
    assert_parity(model, reference, padded_batch(), tolerance)


@devices
@pytest.mark.parametrize("family", ["gpt2", "qwen3", "olmo3", "qwen2_moe"])
@on_ranks(2)
def test_every_plan_and_recomputation(family, device):
    reference = reference_model(family)
    link = late(mesh(device=device))
    plans = [
        BLOCKING,
        DOMINO,
        dt.Overlap(1, 2, sharded=False),
        dt.Overlap(2, 2),
        dt.Overlap(3, 5, sharded=False),
    ]
    plans *= 3 if family == "qwen3" else 1  # The others get more pairs in shuffled orders.
    for overlap, recompute in zip(plans, cycle(["off", "regather", "sublayers"])):
        assert_parity(
            ours_like(reference, link, overlap=overlap, recompute=recompute),
            reference,
            padded_batch(),
        )


@on_ranks(2)
def test_any_batch_and_length_with_poisoned_buffers():
    torch.use_deterministic_algorithms(True)  # Makes torch.empty fill with NaN.
    assert torch.empty(3).isnan().all()
    reference = reference_model("llama")
    link = mesh()
    for batch, length, chunks in (
        (1, 17, 2),
        (3, 17, 2),
        (5, 17, 4),
        (1, 5, 4),
        (2, 26, 3),
        (4, 8, 2),
        (1, 2, 7),
    ):
        ids = tokens(batch, length)
        assert_parity(
            ours_like(reference, link, overlap=dt.Overlap(chunks)),
            reference,
            {"input_ids": ids, "labels": ids},
        )


@pytest.mark.parametrize("direction", ["forward", "backward"])
@on_ranks(2)
def test_a_plan_with_one_wait_removed_fails(direction):
    reference = reference_model("qwen3")
    link = late(mesh())
    model = ours_like(reference, link)
    assert_parity(model, reference, padded_batch())
    link.tp.seconds = 0.05
    schedule = model.program.forward() if direction == "forward" else model.program.backward()[0]
    gathered = [
        n
        for n, step in enumerate(schedule.steps)
        if step.op.name.endswith(f"{direction} all_gather")
    ]
    step = next(step for step in schedule.steps if gathered[2] in step.waits)
    # It waits for the norm, but not for the gather.
    step.waits[step.waits.index(gathered[2])] = gathered[2] - 1
    schedule.steps[gathered[2] - 1].signals = True
    with pytest.raises(AssertionError):
        assert_parity(model, reference, padded_batch())


@pytest.mark.gpu
@pytest.mark.parametrize("lane", [MAIN, SECOND, COMM])
@on_ranks(2)
def test_memory_is_not_reused_early_when_one_lane_lags(lane):
    def lagging(op):
        def run(*reads):
            torch.cuda._sleep(2_000_000)
            return op.run(*reads)

        return replace(op, run=run) if op.lane == lane else op

    Plan.add = lambda self, ops: self.ops.extend(map(lagging, ops))
    reference = reference_model("qwen3")
    link = mesh(device="cuda")
    for recompute in "off", "regather", "sublayers":
        model = ours_like(
            reference,
            link,
            overlap=dt.Overlap(2, staggered=recompute == "regather"),
            recompute=recompute,
        )
        for seed in range(5):
            model.graphs = seed > 1
            assert_parity(model, reference, padded_batch(seed=seed))


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "olmo3", "ministral3"])
@on_ranks(2)
def test_packed_documents_and_left_padding_match_each_document_alone(family):
    reference = reference_model(family)
    model = ours_like(reference, mesh())
    ids = tokens(1, 17)
    documents = ids.split([6, 1, 10], 1)
    want = sum(reference(d, labels=d).loss * (d.numel() - 1) for d in documents[::2]) / 14
    want.backward()
    positions = torch.cat([torch.arange(d.numel()) for d in documents])[None]
    left = torch.stack(
        [torch.nn.functional.pad(d[0], (10 - d.numel(), 0), value=-1) for d in documents]
    )
    for batch in (
        {"input_ids": ids, "position_ids": positions},
        {"input_ids": left, "attention_mask": left >= 0},
    ):
        model.zero_grad()
        loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        assert_close(loss, want)
        assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


@devices
@on_ranks(3)
def test_a_loss_of_ones_own_on_logits_and_hidden_states(device):
    reference = reference_model("qwen3")
    ids = tokens(3, 17)
    model = ours_like(reference, mesh(device=device))
    want = reference(ids, output_hidden_states=True)
    got = model(ids)
    assert_close(got.logits, want.logits, 1e-4)
    (want.logits.sum() / 100 + want.hidden_states[-1].sin().sum()).backward()
    (got.logits.sum() / 100 + got.last_hidden_state.sin().sum()).backward()
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


@on_ranks(2)
def test_frozen_parameters_and_two_forwards_before_two_backwards():
    reference = reference_model("qwen2")
    link = late(mesh())
    model = ours_like(reference, link)
    batches = [padded_batch(seed=1), padded_batch(2, 9, seed=2)]
    embeddings = model.get_input_embeddings(), reference.get_input_embeddings()
    for ours, theirs in embeddings, (model.layers[0], reference.model.layers[0]):
        for module in ours, theirs:
            module.requires_grad_(False)
        for each in model, reference:
            each.zero_grad()
            for loss in [each(**batch).loss for batch in batches]:
                loss.backward()
        assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
    assert "layers.0" not in str(model.program.backward()[0])


@devices
@on_ranks(2)
def test_autocast(device):
    reference = reference_model("llama")
    model = ours_like(reference, mesh(device=device))
    batch = padded_batch()
    reference(**batch).loss.backward()
    with torch.autocast(device, torch.bfloat16):
        loss = model(**batch).loss
        logits = model(batch["input_ids"]).logits
    loss.backward()
    assert logits.dtype == torch.bfloat16 and model.embedding.weight.grad.dtype == torch.float32
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference), 8e-2)


@devices
@on_ranks(2)
def test_dropout_does_not_depend_on_the_split(device):
    config = config_of("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1)
    both = mesh(2, device)
    alone = mesh(1, device)["tp"].get_group()

    def run(link, seed=5, **options):
        model = dt.from_config(config, link, seed=3, **options)
        torch.manual_seed(seed + 100 * model.ranks.tp.rank)  # Only the first tp rank's counts.
        loss = model(**padded_batch()).loss
        loss.backward()
        return model, loss, dt.full_gradients(model)

    one, want, gradients = run(alone, overlap=BLOCKING)
    for options in (
        {},
        {"recompute": "regather"},
        {"recompute": "sublayers", "overlap": dt.Overlap(3, sharded=False)},
    ):
        model, loss, found = run(both, **options)
        assert_close(loss, want)
        assert_same_tensors(found, gradients)
    weights = dt.full_state_dict(model)
    assert all(
        torch.equal(tensor, weights[name]) for name, tensor in dt.full_state_dict(one).items()
    )
    assert run(both, seed=6)[1] != want
    reference = reference_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1).eval()
    assert_parity(ours_like(reference, both).eval(), reference, padded_batch())


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma2", "olmoe"])
@on_ranks(2)
def test_a_step_with_dropout_through_the_kernels_and_through_their_references(family):
    drop = (
        {"attn_pdrop": 0.2, "resid_pdrop": 0.2} if family == "gpt2" else {"attention_dropout": 0.2}
    )
    one = {"num_hidden_layers": 1} | (
        {"layer_types": ["sliding_attention"]} if family == "gemma2" else {}
    )
    reference = reference_model(family, **one, **drop)
    link = mesh(2, "cuda")
    results = []
    for replaced in (), KERNELS:
        os.environ["DOMINO_TRITON_REFERENCE"] = ",".join(replaced)
        model = ours_like(reference, link)
        model(**padded_batch(1, 11), dropout_key=7).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        results.append((dt.full_gradients(model), dt.full_state_dict(model)))
    for got, want in zip(*results, strict=True):
        assert_same_tensors(got, want)
