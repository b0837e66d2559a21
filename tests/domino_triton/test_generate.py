"""`generate`, against transformers' and against our own training pass."""

import gc
from unittest.mock import patch

import peft
import pytest
import torch
import transformers

import domino_triton as dt
from domino_triton.generation import decoding, passes, prefill
from domino_triton.generation.programs import GenerationProgram
from domino_triton.generation.sampler import Sampler, Sampling
from domino_triton.graphs.replays import Replays
from domino_triton.planning.rows import token_bucket
from tests.compare import assert_close
from tests.ranks import gathered, mesh, on_ranks, rank
from tests.reference import (
    FAMILIES,
    SPARSE_FAMILIES,
    VOCABULARY,
    ours_like,
    ragged_batch,
    reference_model,
    same_normal,
)

PAD = 100
ENDLESS = {"eos_token_id": None, "pad_token_id": PAD}
SAMPLED = {"do_sample": True, "top_k": 0, "return_dict_in_generate": True, "pad_token_id": PAD}
# Windows with a soft cap, sinks, latent attention, DeltaNet, learned positions, and LongRoPE.
KINDS = ["gemma2", "gpt_oss", "deepseek_v3", "qwen3_next", "gpt2", "phi3"]


def prompts(lengths=(9, 1, 4)):
    batch = ragged_batch(lengths, left=True)
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}


def watched(kind, method):
    return patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


def reference_of(family):
    changes = {"output_router_logits": False} if family in SPARSE_FAMILIES else {}
    return reference_model(family, **changes).eval()


def assert_generates_like(model, reference, batch, **settings):
    want = reference.generate(**batch, **settings, return_dict_in_generate=True, output_logits=True)
    got = model.generate(**batch, **settings, return_dict_in_generate=True)
    assert torch.equal(got.sequences.cpu(), want.sequences), reference.config.model_type
    new = want.sequences[:, batch["input_ids"].shape[1] :, None]
    logprobs = torch.stack(want.logits, 1).log_softmax(2).gather(2, new)[..., 0]
    assert_close(got.token_logprobs, logprobs * got.completion_mask.cpu(), 1e-4)
    return got


def assert_matches_training(model, batch, got, temperature=1.0, tolerance=1e-4):
    width = batch["input_ids"].shape[1]
    mask = batch["attention_mask"].to(got.sequences)
    mask = mask.repeat_interleave(len(got.sequences) // len(mask), 0)
    mask = torch.cat([mask, got.completion_mask], 1)
    labels = got.sequences.masked_fill(mask == 0, -100)
    with torch.no_grad():
        out = model(got.sequences, mask, labels=labels, temperature=temperature)
    assert_close(got.token_logprobs, out.token_logprobs[:, width:], tolerance)


@on_ranks(3)
def test_each_kind_of_cache_gives_transformers_tokens_in_any_stages_and_chunks():
    """The caches grow twice, and prompts are cut by chunks and by groups."""
    ranks = mesh(3)
    decoding.FIRST_CAPACITY = 2
    prefill.GROUP_ROWS = 10
    passes.CHUNK_ROWS = 4
    for family in KINDS:
        reference = reference_of(family)
        model = ours_like(reference, ranks)
        assert_generates_like(model, reference, prompts(), max_new_tokens=8, **ENDLESS)


@pytest.mark.slow
@on_ranks(1)
def test_every_family_gives_transformers_tokens():
    ranks = mesh(1)
    for family in FAMILIES.keys() - KINDS:
        reference = reference_of(family)
        model = ours_like(reference, ranks)
        assert_generates_like(model, reference, prompts(), max_new_tokens=3, **ENDLESS)


@on_ranks(2)
def test_the_generation_config_is_followed_as_in_transformers():
    reference = reference_of("llama")
    model = ours_like(reference, mesh(2))
    batch = prompts()
    endless = reference.generate(**batch, max_new_tokens=6, **ENDLESS)
    stops = endless[range(3), [10, 12, 14]].tolist()
    for each in model, reference:
        each.generation_config.update(eos_token_id=stops, repetition_penalty=1.02, max_length=30)
    got = assert_generates_like(model, reference, batch)
    assert got.sequences.shape[1] < 30 and not got.completion_mask.all()
    given = transformers.GenerationConfig(max_new_tokens=7, min_new_tokens=4, pad_token_id=PAD)
    assert_generates_like(model, reference, batch, generation_config=given)
    suppressed = got.sequences[:, 9].tolist()
    assert_generates_like(model, reference, batch, suppress_tokens=suppressed, max_length=13)
    assert_generates_like(model, reference, batch, repetition_penalty=0.3, max_new_tokens=5)
    padded = {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, PAD)}
    assert_generates_like(model, reference, padded, max_new_tokens=1, **ENDLESS)

    real_first = batch["attention_mask"].argsort(descending=True, stable=True)
    on_the_right = {name: each.gather(1, real_first) for name, each in batch.items()}
    assert torch.equal(model.generate(**on_the_right)[:, 9:], got.sequences[:, 9:])


@on_ranks(2)
def test_top_k_top_p_and_min_p_keep_transformers_tokens_and_no_logits_travel():
    model = ours_like(reference_of("llama"), mesh(2))
    tp = model.ranks.tp
    scores = same_normal(40, VOCABULARY) * torch.linspace(0.01, 30, 40)[:, None]
    own = slice(model.head.own.start, model.head.own.stop)
    for top_k, top_p, min_p in [(5, 1, 0), (0, 0.8, 0), (70, 0.9, 0), (0, 1e-9, 0), (9, 0.99, 0.1)]:
        want = scores
        if top_k:
            want = transformers.TopKLogitsWarper(top_k)(None, want)
        want = transformers.TopPLogitsWarper(top_p)(None, want)
        want = transformers.MinPLogitsWarper(min_p)(None, want)
        sampling = Sampling(do_sample=True, top_k=top_k, top_p=top_p, min_p=min_p)
        floors = Sampler(sampling, model.head, tp)._floors(scores[:, own].contiguous())
        assert torch.equal(scores >= floors[:, None], want.isfinite())

    model.resize_token_embeddings(4000, mean_resizing=False)
    with patch.object(tp, "transfer", wraps=tp.transfer) as transfer:
        model.generate(**prompts(), do_sample=True, top_k=20, top_p=0.9, max_new_tokens=2)
    assert max(call.args[1].numel() for call in transfer.call_args_list) <= 16 * 256


@on_ranks(2)
def test_samples_are_the_same_at_any_tp_and_differ_between_replicas():
    reference = reference_of("gemma2")
    settings = SAMPLED | {"temperature": 0.7, "top_p": 0.9, "num_return_sequences": 3}
    results = []
    for tp in 2, 1:
        model = ours_like(reference, mesh(tp))
        torch.manual_seed(rank() if tp == 2 else 0)
        results.append(model.generate(**prompts(), max_new_tokens=6, **settings))
        assert_matches_training(model, prompts(), results[-1], temperature=0.7)
    split, replica = (gathered(each.sequences.tolist()) for each in results)
    assert split[0] == split[1] == replica[0] != replica[1]
    assert len(set(map(tuple, split[0]))) == 9

    state = torch.get_rng_state()
    for _ in range(rank()):  # No other replica takes part.
        model.generate(**prompts(), max_new_tokens=2)
    assert torch.equal(torch.get_rng_state(), state)


@on_ranks(1)
def test_a_prompt_is_read_once_and_finished_rows_leave_the_batch():
    model = ours_like(reference_of("qwen3_next"), mesh(1))
    batch = prompts([30, 17])
    settings = SAMPLED | {"num_return_sequences": 32, "max_new_tokens": 30}
    with watched(GenerationProgram, "hidden_states") as run:
        got = model.generate(**batch, eos_token_id=list(range(40)), **settings)
    of_prefill, *of_steps = [call.args[0].setup.rows for call in run.call_args_list]
    assert of_prefill == 48
    live = got.completion_mask.sum(0)[1:].tolist()
    assert all(rows < 2 * token_bucket(count) for rows, count in zip(of_steps, live, strict=True))
    assert of_steps[-1] <= 4 and len(of_steps) < 29
    assert (got.sequences[:, 30:][~got.completion_mask] == PAD).all()
    assert_matches_training(model, batch, got)
    assert not any(isinstance(each, decoding.Decoding) for each in gc.get_objects())


@on_ranks(2)
def test_it_reads_the_weights_as_training_has_them_now():
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    lora = {"target_modules": "all-linear", "lora_dropout": 0.3}
    tokens = {"target_modules": ["q_proj"], "trainable_token_indices": list(range(0, 100, 2))}
    batch = prompts()
    for family, tp, options, adapter, tolerance in [
        ("qwen2_moe", 2, {"quantization_config": nf4}, lora, 1e-4),
        ("llama", 1, {}, tokens, 1e-4),
        ("llama", 1, {"shard_weights": True}, None, 1e-4),
        ("llama", 2, {"precision": "fp8", "recompute": "sublayers", "offload": True}, None, 2e-2),
        ("llama", 2, {"precision": "bf16", "partial_sums": "fp8"}, None, 3e-2),
    ]:
        model = ours_like(reference_of(family), mesh(tp), **options)
        if adapter:
            model.add_adapter(peft.LoraConfig(r=2, **adapter))
        optimizer = dt.ShardedOptimizer(model, torch.optim.AdamW, lr=0.03)
        before = model.generate(**batch, max_new_tokens=3, return_dict_in_generate=True)
        model.train()(**ragged_batch([7, 9])).loss.backward()
        optimizer.step()
        got = model.generate(**batch, max_new_tokens=3, return_dict_in_generate=True)
        assert all(module.training for module in model.modules())
        assert not torch.allclose(got.token_logprobs, before.token_logprobs, atol=0.05)
        assert_matches_training(model.eval(), batch, got, tolerance=tolerance)
        if adapter:
            with model.disable_adapter(), torch.inference_mode():
                assert torch.equal(model.generate(**batch, max_new_tokens=3), before.sequences)


@on_ranks(2)
def test_what_it_cannot_do_is_refused_by_name_on_every_rank():
    model = ours_like(reference_of("llama"), mesh(2))
    batch = prompts()
    ids = batch["input_ids"]
    for keywords, words in [
        ({"num_beams": 2}, "does not support num_beams=2; leave it out"),
        ({"output_scores": True}, "output_scores"),
        ({"streamer": object()}, "streamer"),
        ({"max_tokens": 5}, "max_tokens=5"),
        ({"cache_implementation": "quantized"}, "cache_implementation='quantized'"),
        ({"generation_config": transformers.GenerationConfig(stop_strings="a")}, "stop_strings"),
        ({"pixel_values": ids}, "only the text model"),
        ({"do_sample": True, "temperature": 0}, "do_sample=False"),
        ({"temperature": 0.7}, "does nothing to greedy decoding; pass do_sample=True"),
        ({"do_sample": True, "top_p": 1.5}, "top_p=1.5 is not"),
        ({"num_return_sequences": 2}, "would all be equal"),
        ({"max_new_tokens": 0}, "max_new_tokens=0 is not"),
        ({"max_length": 9}, "leaves no room"),
        ({"max_new_tokens": 56}, "9 tokens and 56 new ones are more than this model's 64"),
        ({"input_ids": ids + VOCABULARY}, "outside this model's vocabulary"),
        ({"attention_mask": torch.zeros_like(ids)}, "prompt 0 is all padding"),
        ({"attention_mask": torch.arange(9).repeat(3, 1) % 2}, "padding between real tokens"),
        ({"input_ids": ids.roll(rank(), 1)}, "got different batches"),
        ({"max_new_tokens": 3 + rank()}, "got different batches"),
    ]:
        with pytest.raises(ValueError, match=words):
            model.generate(**batch | keywords)

    model.generation_config.typical_p = 0.5
    with pytest.raises(ValueError, match="the model's generation_config has; pass typical_p=None"):
        model.generate(**batch)
    assert model.generate(**batch, typical_p=None, **ENDLESS).shape == (3, 29)
    model.generation_config.typical_p = None
    hook = model.layers[1].register_forward_hook(lambda *_: None)
    with hook, pytest.raises(ValueError, match=r"calls no hooks, and layers\.1 has one"):
        model.generate(**batch)
    with torch.no_grad():
        model.head.norm_weight.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="inf or NaN"):
        model.generate(**batch, do_sample=True, top_p=0.5, max_new_tokens=2)


@pytest.mark.gpu
@pytest.mark.main
@on_ranks(2)
def test_on_a_card_steps_are_replayed_and_all_memory_comes_back():
    ranks = mesh(2, "cuda")
    decoding.FIRST_CAPACITY = 5
    for family in "qwen3_next", "mistral":
        reference = reference_of(family)
        model = ours_like(reference, ranks)
        assert_generates_like(model, reference, prompts(), max_new_tokens=9, **ENDLESS)

    settings = SAMPLED | {"top_k": 30, "top_p": 0.95, "repetition_penalty": 1.1}
    settings |= {"num_return_sequences": 11, "eos_token_id": list(range(20)), "max_new_tokens": 12}
    results = []
    for graphs in False, True:
        model.graphs = graphs
        torch.manual_seed(0)
        before = torch.cuda.memory_allocated()
        with watched(torch.cuda.CUDAGraph, "replay") as replay:
            results.append(model.generate(**prompts(), **settings))
        assert (replay.call_count >= 5) == graphs
        assert torch.cuda.memory_allocated() - before < 2**15
    pools = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
    model.generate(**prompts(), **settings)
    assert {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} == pools
    assert all(map(torch.equal, results[0].values(), results[1].values()))
    assert_matches_training(model, prompts(), results[1])

    with watched(Replays, "release") as release:
        model.generate(**prompts(), max_new_tokens=1)
        assert not release.called
        with patch.object(torch.cuda, "mem_get_info", return_value=(rank() * 2**40, 2**40)):
            model.generate(**prompts(), max_new_tokens=1)
        assert release.called  # on both ranks, though only one is short of memory
