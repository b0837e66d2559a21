"""Long calls: bounded plans give the reference's gradients, and little grows with the length."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import domino_triton as dt
from domino_triton.models.configs import load_config
from domino_triton.models.heads import model_class
from domino_triton.nn.options import EngineOptions
from domino_triton.nn.rope import Rope
from domino_triton.planning.batch import Batch
from domino_triton.planning.call import Inputs
from domino_triton.planning.rows import Rows, cut_chunks
from domino_triton.scheduler.collectives import Collectives
from domino_triton.scheduler.plan import COMM
from domino_triton.sharding.ranks import Ranks
from domino_triton.tuning import plans
from tests.adapters import adapted_pair, assert_like_peft, assert_same_gradients, lora
from tests.compare import assert_close
from tests.domino_triton import test_score_head
from tests.domino_triton.test_extending import HIDDEN, TwoLinear
from tests.domino_triton.test_ordering import batch_of, shuffled
from tests.ranks import mesh, on_ranks, rank
from tests.reference import (
    assert_parity,
    assert_same_tensors,
    config_of,
    gradients_of,
    ours_like,
    ragged_batch,
    reference_model,
    same_normal,
    tokens,
)
from tests.test_hooks import assert_hooked_parity, packed_batch

LONG = {"overlap": dt.Overlap(5), "recompute": "sublayers"}
META = torch.device("meta")


def meta_ranks(tp):
    peers = Collectives(None)
    peers.size = tp
    peers.broadcast = lambda tensor: tensor
    return Ranks(peers, Collectives(None), META)


def peak_bytes(model, length):
    """Those of one sequence, under the default plan."""
    head = model.decoder.head
    ids = torch.empty(length, dtype=torch.long, device=META)
    rows = Rows(Batch.of(torch.Size([1, length]), None, None, META), length, None)
    objective = head.mean_loss(kept=False)
    overlap = plans.default_overlap(model.ranks, "sublayers", length, head.hidden)
    inputs = Inputs(rows=rows, ids=ids, targets=ids, objective=objective)
    return model.engine.peak_memory(inputs, overlap).total(), length // overlap.chunks


@pytest.mark.parametrize(
    ("name", "tp", "saved", "sizes"),
    [
        # Its queries are as wide on a rank as its full rows.
        ("llama3-8b", 8, 5, {"num_hidden_layers": 2, "num_attention_heads": 256}),
        ("llama3-8b", 1, 3, {"num_hidden_layers": 2, "num_attention_heads": 128}),
        ("qwen3.5-27b", 8, 9, {"num_hidden_layers": 4}),
        ("qwen3-30b-a3b", 8, 3, {"num_hidden_layers": 1}),
    ],
)
def test_only_keys_values_and_a_ranks_own_rows_grow_with_the_length(name, tp, saved, sizes):
    config = load_config(name, **sizes)
    options = EngineOptions(recompute="sublayers")
    model = model_class(config)(config, meta_ranks(tp), torch.bfloat16, options)
    length = 8 * plans.LARGEST_CHUNK * min(tp, 2) // 2 ** (config.hidden_size - 1).bit_length()
    short, short_chunk = peak_bytes(model, length)
    long, long_chunk = peak_bytes(model, 2 * length)
    assert short_chunk == long_chunk

    # In bytes a token. A rank saves its rows of each sublayer's input, and at tp=1 of each layer's.
    own_row = 2 * config.hidden_size / tp
    kv = 2 * 2 * config.head_dim * max(config.num_key_value_heads // tp, 1)
    gradients = 2 * kv + own_row  # K's and V's in fp32, and the residual stream's
    numbers = 64  # log-probabilities, and DeltaNet's state at each chunk's end
    assert saved * own_row <= (long - short) / length <= saved * own_row + kv + gradients + numbers


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(lambda p: p["tp"])
def test_bounded_plans_have_transformers_loss_and_gradients(tp):
    ranks = shuffled(tp)
    whole = batch_of(tokens(2, 15))
    for family, overlap, batch in [
        ("llama", dt.Overlap(6, streams=False), packed_batch()),
        ("gpt_oss", dt.Overlap(5, sharded=False), ragged_batch([19, 7])),  # sinks, a window
        ("olmo2", dt.Overlap(5, 2, staggered=True), whole),  # post-norms, a norm over all heads
        ("deepseek_v3", dt.Overlap(5), whole),
        ("qwen3_5_text", dt.Overlap(7), whole),
    ]:
        reference = reference_model(family)
        model = ours_like(reference, ranks, overlap=overlap, recompute="sublayers")
        assert_parity(model, reference, batch | {"use_cache": False})
        assert model.program.setup.bounded
    assert_like_peft(*adapted_pair("qwen3", ranks, lora(), **LONG), whole)


@pytest.mark.slow
@on_ranks(2)
def test_hidden_states_hooks_and_a_score_head():
    link = mesh(2)
    reference = reference_model("llama")
    model = ours_like(reference, link, **LONG)
    batch = batch_of(tokens(2, 15))
    weights = same_normal(2, 15, reference.config.hidden_size)
    for loss_weight in 1, None:
        for each in model, reference:
            each.zero_grad()
        got = model(**batch)
        want = reference(**batch, output_hidden_states=True)
        assert_close(got.last_hidden_state, want.hidden_states[-1], 1e-4)
        for output, hidden in (got, got.last_hidden_state), (want, want.hidden_states[-1]):
            ((hidden * weights).mean() + (output.loss if loss_weight else 0)).backward()
        assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
    assert_hooked_parity(model, reference, packed_batch(), ["embedding", "1"])

    scorer = test_score_head.classifier(num_labels=3)
    config = config_of("llama", pad_token_id=test_score_head.PAD)
    model = dt.from_config(config, link, num_labels=3, **LONG)
    dt.load_full_state_dict(model, scorer.state_dict())
    labels = torch.arange(len(test_score_head.LENGTHS)) % 3
    test_score_head.assert_like(model, scorer, test_score_head.batch_of(labels), link)


@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(lambda p: p["tp"])
def test_dropout_fp8_and_a_sublayer_that_is_recomputed_whole(tp):
    def gradients(precision, **options):
        sublayers = [
            dt.nn.Attention(HIDDEN, 2, rope=100.0, dropout=0.2, residual_dropout=0.1),
            dt.nn.MLP(HIDDEN, residual_dropout=0.1),
            TwoLinear(HIDDEN),
            dt.nn.Attention(HIDDEN, 2),
        ]
        stack = dt.nn.Stack(sublayers, ranks, seed=0, precision=precision, **options)
        x = same_normal(1, 23, HIDDEN).requires_grad_()
        stack(x, dropout_key=7).square().sum().backward()
        return dt.full_gradients(stack) | {"x": x.grad}

    ranks = shuffled(tp)
    for precision in None, "fp8":
        want = gradients(precision, overlap=dt.Overlap(5))
        assert_same_tensors(gradients(precision, **LONG), want)


@pytest.mark.slow
@on_ranks(2)
def test_a_replica_with_a_long_call_keeps_step_with_one_that_has_a_short_one():
    options = LONG if rank() else {"recompute": "sublayers"}
    for targets in ["q_proj"], ["up_proj"]:
        config = lora(target_modules=targets)
        model, theirs = adapted_pair("llama", mesh(1), config, shard_weights=True, **options)
        ids = tokens(2, 15)
        theirs(**batch_of(ids)).loss.backward()
        model(**batch_of(ids[rank(), None])).loss.backward()
        assert_same_gradients(model, theirs)


@on_ranks(2)
def test_every_collective_travels_under_a_turn():
    model = dt.from_config(
        config_of("llama"), mesh(2), overlap=dt.Overlap(6, streams=False), recompute="sublayers"
    )
    model(**batch_of(tokens(1, 24)))
    for schedule in model.program.forward(), model.program.backward().schedule:
        ops = [step.op for step in schedule.steps]
        collectives = [n for n, op in enumerate(ops) if op.name.endswith(("gather", "scatter"))]
        assert len(collectives) >= 6 * 4 * model.config.num_hidden_layers
        for number in collectives:
            if not ops[number].name.startswith("layers"):
                continue
            # The ops that the compute lane runs before it first waits for this one.
            beside = set()
            for step in schedule.steps[number:]:
                if step.op.lane != COMM:
                    if any(earlier >= number for earlier in step.waits):
                        break
                    beside.add(step.op.chunk)
            assert beside - {None}, ops[number].label


@pytest.mark.gpu
@on_ranks(2)
def test_a_bounded_plan_on_two_streams_is_replayed_and_offloaded():
    reference = reference_model("llama")
    model = ours_like(reference, mesh(2, "cuda"), offload=True, **LONG)
    for seed in range(3):
        assert_parity(model, reference, batch_of(tokens(2, 16, seed)))
    assert model.engine.replays.replayed


@on_ranks(2)
def test_tuned_plans_have_bounded_chunks_and_long_calls_are_not_timed():
    def choose(ranks, trial, call, rows):
        timed.append(call.size)
        return dt.Overlap(1, streams=False)

    timed = []
    plans.choose_overlap = choose
    model = dt.from_config(config_of("llama"), mesh(2), recompute="sublayers")
    plans.LARGEST_CHUNK = 8 * model.config.hidden_size
    for length, chunks in (16, 1), (64, 4), (80, 8):
        model(**batch_of(tokens(2, length // 2)))
        assert model.program.call.overlap.chunks == chunks
    assert timed == [16]


@on_ranks(2)
def test_no_rank_times_plans_if_one_has_no_room_for_the_rehearsal():
    plans.tunes = lambda ranks: True
    plans.Search = lambda *given, **named: SimpleNamespace(space=list)
    plans.Rehearsal = None
    plans.free_bytes = lambda device: 2**40 * rank()
    model = dt.from_config(config_of("llama"), mesh(2), recompute="regather")
    model(**batch_of(tokens(1, 16))).loss.backward()
    assert model.program.call.overlap == dt.Overlap()


def test_a_rehearsal_is_counted_before_it_is_built():
    config = load_config("llama3-70b", num_hidden_layers=2)
    model = model_class(config)(config, meta_ranks(2), torch.bfloat16, EngineOptions())
    call = SimpleNamespace(size=2048, dtype=torch.bfloat16, recompute="sublayers")
    counted = plans.rehearsal_bytes(model.ranks, model.engine.tuned.trial, call)
    layer = sum(p.local.nbytes for p in model.layers[0].parameters())
    layers = len(model.engine.tuned.trial.shapes) // 2
    assert (
        2 * layers * layer < counted < 4 * layers * layer
    )  # with their gradients, and activations


def test_angles_at_a_million_tokens_are_transformers_own():
    yarn = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 8192}
    position = torch.tensor([0, 8191, 2**20 - 1, 2**24 - 1])
    for settings in {"rope_type": "default"}, yarn:
        settings = settings | {"rope_theta": 500000.0}
        config = config_of("llama", head_dim=128, max_position_embeddings=2**20)
        config.rope_parameters = dict(settings)
        cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), position[None])
        rope = Rope(settings, 128)
        table = rope.table(position, rope.frequencies_for(position))
        assert_close(table, torch.cat([cos[0, :, :64], sin[0, :, :64]], 1), 1e-6)


def test_a_call_past_the_limit_of_fp32_is_refused():
    assert cut_chunks(2**24, 8, dt.Overlap(256))[-1].end == 2**24
    with pytest.raises(ValueError, match="is over the limit of 16,777,216; use shorter sequences"):
        cut_chunks(2**24 + 1, 8, dt.Overlap(256))
