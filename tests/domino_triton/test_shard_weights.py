"""`shard_weights=True`: dp shards the weights, and both passes gather each layer's."""

from functools import partial

import pytest
import torch

import domino_triton as dt
from domino_triton.graphs.segments import cut
from domino_triton.scheduler.plan import DATA
from domino_triton.sharding.ranks import ranks_of
from tests.adapters import adapted_pair, assert_same_gradients, lora
from tests.command import metrics
from tests.compare import assert_close
from tests.domino_triton.test_plain_loop import LARGE, SMALL, batches
from tests.jobs import train
from tests.pairs import SGD, Pair
from tests.ranks import gathered, late, mesh, on_ranks, rank
from tests.reference import (
    VOCABULARY,
    assert_same_tensors,
    config_of,
    loaded_in_transformers,
    reference_model,
    same_normal,
    tokens,
)

ADAMW = partial(torch.optim.AdamW, lr=1e-2, eps=1e-4)


@pytest.mark.parametrize(("tp", "dp"), [(2, 2), (1, 3)])
@on_ranks(lambda p: p["tp"] * p["dp"])
def test_steps_equal_transformers_over_a_slow_link(tp, dp):
    """Four layers go round the ring twice, and a gather that came too early would show."""
    ranks = late(mesh(tp))
    for family, recompute, overlap, sharded in [
        ("gpt2", None, dt.Overlap(2), True),
        ("llama", "sublayers", dt.Overlap(3), False),
        ("qwen3", "regather", dt.Overlap(2, sharded=ranks.dp.rank == 0), True),
    ]:
        pair = Pair(ranks, family, 4, recompute=recompute, overlap=overlap, shard_weights=True)
        model = pair.model
        matrices = [p for p in model.parameters() if p.ndim == 2]
        held = gathered(sum(p.local.numel() for p in matrices))
        assert max(held) < 1.2 * sum(p.numel() for p in matrices) / (tp * dp) * (1 + (tp > 1) / 4)
        optimizer = dt.ShardedOptimizer(model, SGD) if sharded else SGD(model.parameters())
        for step in range(2):
            with model.no_sync():
                pair.backward(step)
            pair.backward(5)
            pair.assert_same_gradients()
            pair.step(optimizer)
            optimizer.zero_grad()


@on_ranks(2)
def test_each_gather_runs_beside_the_layer_before_it():
    pair = Pair(mesh(1), "qwen3", 12, shard_weights=True)
    with torch.autocast("cpu"):
        pair.loss().backward()
    program = pair.model.program
    assert not [name for name in program.saved if name.startswith("cast")]
    for schedule in program.forward(), program.backward().schedule:
        segments, gaps = cut([step.op for step in schedule.steps])
        readers = [{name for op in segment for name in op.inputs} for segment in segments]
        gathers = [(n, op) for n, ops in gaps.items() for op in ops if op.reuses_memory]
        assert len(gathers) >= 13 and all(op.lane == DATA for _, op in gathers)
        assert [n for n, _ in gathers].count(-1) == 1  # Only the first has nothing to hide under.
        for n, op in gathers:
            assert op.writes[0] in readers[n + 1]
            assert n < 0 or readers[n].isdisjoint(op.writes)


@on_ranks(4)
def test_experts_fp8_autocast_and_hooks_compute_what_they_do_unsharded():
    ranks = ranks_of(mesh(2))
    ids = tokens(2, 16, ranks.dp.rank)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
    for config, options, autocast, hooked in [
        (config_of("qwen2_moe", num_hidden_layers=3), {"recompute": "sublayers"}, False, False),
        (config_of("qwen3", **sizes), {"precision": "fp8", "dtype": torch.bfloat16}, False, False),
        (config_of("qwen3", **sizes), {}, True, False),
        (config_of("gpt2"), {}, False, True),
    ]:
        found = []
        for shard_weights in False, True:
            model = dt.from_config(config, ranks, shard_weights=shard_weights, **options)
            if hooked:
                for module in model.get_input_embeddings(), model.layers[0]:
                    module.register_forward_hook(lambda module, inputs, output: 2 * output)
            optimizer = dt.ShardedOptimizer(model, SGD, clip=0.5)
            for _ in range(2):
                with torch.autocast("cpu", enabled=autocast):
                    loss = model(ids, labels=ids).loss
                loss.backward()
                optimizer.step()
            found.append(dt.full_state_dict(model) | {"loss": loss})
        assert_same_tensors(*found, 1e-5)


@on_ranks(4)
def test_an_adapter_on_a_sharded_base(tmp_path):
    ranks = ranks_of(mesh(2))
    ids = tokens(2, 9)
    own = ids[ranks.dp.rank, None]
    base = reference_model("llama", num_hidden_layers=3)
    for config in lora(modules_to_save=["lm_head"]), lora(trainable_token_indices=[1, 99]):
        model, theirs = adapted_pair("llama", ranks, config, base, shard_weights=True)
        frozen = model.layers[0]["mlp"].in_weight
        assert not frozen.requires_grad and frozen.local.ndim == 1
        optimizer = dt.ShardedOptimizer(model, SGD)
        assert frozen.domino_record.owner.gradients.memory is None
        model(own, labels=own).loss.backward()
        theirs(ids, labels=ids).loss.backward()
        assert_same_gradients(model, theirs)
        for each in optimizer, SGD(theirs.parameters()):
            each.step()
        with torch.no_grad():
            with model.disable_adapter():
                assert_close(model(own).logits, base(own).logits, 1e-4)
            want = theirs(own).logits
            model.merge_and_unload().save_pretrained(tmp_path)
            assert_close(model(own).logits, want, 1e-4)
            assert_close(loaded_in_transformers(tmp_path)(own).logits, want, 1e-4)


@on_ranks(4)
def test_checkpoints_move_between_layouts_and_stages(tmp_path):
    reference = reference_model("qwen3", num_hidden_layers=1)
    theirs = ADAMW(reference.parameters())
    stages = [(2, True, True), (1, True, False), (4, False, True), (2, False, False)]
    for step, (tp, shard_weights, sharded) in enumerate(stages):
        pair = Pair(mesh(tp), shard_weights=shard_weights)
        pair.reference = reference
        model = pair.model
        optimizer = (
            dt.ShardedOptimizer(model, torch.optim.AdamW, **ADAMW.keywords)
            if sharded
            else ADAMW(model.parameters())
        )
        if step:
            dt.load_checkpoint(tmp_path, model, optimizer)
        pair.backward(step)
        for each in optimizer, theirs:
            each.step()
            each.zero_grad()
        assert_same_tensors(dt.full_state_dict(model), reference.state_dict())
        dt.save_checkpoint(tmp_path, model, optimizer)


@on_ranks(4)
def test_every_way_of_building_and_then_resizing_or_casting(tmp_path):
    link = mesh(2)
    reference = reference_model("gpt2")
    whole = dt.from_config(config_of("gpt2"), link, seed=3)
    fresh = dt.from_config(config_of("gpt2"), link, seed=3, shard_weights=True)
    assert_same_tensors(dt.full_state_dict(fresh), dt.full_state_dict(whole), 0)
    dt.from_transformers(reference, link, shard_weights=True).save_pretrained(tmp_path)
    model = dt.from_pretrained(tmp_path, link, shard_weights=True)
    assert_same_tensors(dt.full_state_dict(model), reference.state_dict(), 0)

    ids = tokens(1, 9)
    model.resize_token_embeddings(VOCABULARY + 9)
    assert model.get_input_embeddings().weight.local.ndim == 1
    for dtype, tolerance in (torch.float32, 1e-4), (torch.bfloat16, 3e-2):
        logits = model.to(dtype)(ids).logits
        assert_close(logits[..., :VOCABULARY].float(), reference(ids).logits, tolerance)
    logits.sum().backward()
    assert {p.grad.dtype for p in model.parameters()} == {torch.bfloat16}

    x = same_normal(1, 5, 16)
    stacks = [
        dt.nn.Stack([dt.nn.MLP(16) for _ in range(5)], link, seed=0, shard_weights=shard_weights)
        for shard_weights in (False, True)
    ]
    for stack in stacks:
        stack(x).sin().sum().backward()
    assert_same_tensors(*map(dt.full_gradients, stacks))
    with pytest.raises(ValueError, match=r"reduce_group.* shard_weights=True"):
        group = {"params": list(model.parameters()), "reduce_group": link["dp"].get_group()}
        dt.ShardedOptimizer(model, params=[group])


@pytest.mark.slow
@on_ranks(2)
def test_the_command_takes_the_same_steps_and_may_stop_sharding_when_it_resumes(tmp_path):
    mesh(1)
    data = tmp_path / f"{rank()}" / "a.jsonl"
    data.parent.mkdir()
    data.write_text("".join(f'{{"text": "{n} and {n}"}}\n' for n in range(40)))
    common = {
        "data": [str(gathered(data)[0])],
        "dp": 2,
        "steps": 3,
        "batch": 2,
        "seq": 16,
        "schedule": "constant",
        "warmup": 0,
    }
    train(out=str(tmp_path / "whole"), **common)
    out = str(tmp_path / "sharded")
    train(out=out, shard_weights=True, **common | {"steps": 2})
    train(out=out, resume=True, dp=2, shard_weights=False, steps=3)
    assert metrics(tmp_path / "sharded") == pytest.approx(metrics(tmp_path / "whole"), rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("whole_step", [False, True])
@on_ranks(2)
def test_graphs_give_what_launched_passes_do(whole_step):
    """Left to capture themselves, the replicas do so at different calls, and one guesses wrong."""
    ranks = ranks_of(mesh(1, "cuda"))
    found = []
    for fast in False, True:
        config = config_of("llama", num_hidden_layers=3, hidden_size=36, vocab_size=128)
        model = dt.from_config(config, ranks, shard_weights=fast, graphs=fast)
        optimizer = dt.ShardedOptimizer(model, partial(SGD, fused=True))

        def step(batch, other_loss=False, model=model, optimizer=optimizer):
            out = model(**batch)
            (out.loss + out.last_hidden_state.mean() if other_loss else out.loss).backward()
            optimizer.step()

        if whole_step:
            step = dt.graphed(step) if fast else step
            for seed in range(4):
                ids = tokens(1, 16, 2 * seed + ranks.dp.rank).cuda()
                step({"input_ids": ids, "labels": ids})
            assert not fast or step.replays == 2
        else:
            stream = batches(ranks, *([SMALL], [SMALL, LARGE])[ranks.dp.rank])
            for number in range(5):
                step(next(stream), other_loss=number == 4 and ranks.dp.rank == 0)
            assert not fast or model.engine.replays.replayed
        found.append(dt.full_state_dict(model))
    assert_same_tensors(*found, 1e-5)
