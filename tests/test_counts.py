"""The exact work of a few small steps, so that a change cannot add any unseen.

The expected counts are the files of tests/counts/. After a change that is meant to alter them:

    RENEW_COUNTS=1 python -m tests.softcard pytest tests/test_counts.py

They hold for the torch of constraints.txt, since its operators and allocator are counted too.
"""

import difflib
import os
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import domino_triton as dt
from bench import counts, counts_steps
from bench.counts_least import Inference, Recipe, Tokens, least_of_inference, least_of_step
from domino_triton.scheduler.collectives import Collectives
from domino_triton.sharding.ranks import Ranks
from tests.ranks import on_ranks
from tests.softcard.tally import FIELDS

EXPECTED = Path(__file__).with_name("counts")
RENEW = "RENEW_COUNTS=1 python -m tests.softcard pytest tests/test_counts.py"
# Rows of bench/counts.py with two layers. Their width costs nothing, since no values are computed.
STEPS = {
    "1b-chats": {"counted": 4},
    "1b-fp8-accumulated": {"micro_batches": 2},
    "1b-generate": {},
    "8b-plain": {},
}


def exact_listing(found):
    by_name = defaultdict(Counter)
    for (name, _), line in found.lines.items():
        by_name[name] += line
    lines = [f"{key}: {value}" for key, value in found.figures.items()]
    lines += ["", "Over all those steps:"]
    for name, line in sorted(by_name.items()):
        fields = [f"{field} {line[field]:,}" for field in FIELDS if line[field]]
        lines.append(f"{name}: {'; '.join(fields)}")
    return "\n".join(lines) + "\n"


@on_ranks(1)
def write_counts(name, path):
    row = counts_steps.ROWS[name]
    row = replace(row, shape=replace(row.shape, layers=2), options=row.options | STEPS[name])
    with mock.patch.dict(os.environ, counts.CARD):
        for variable in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
            del os.environ[variable]  # The benchmarks then emulate the other ranks.
        path.write_text(exact_listing(counts.count(row)))


@pytest.mark.softcard
@pytest.mark.parametrize("name", STEPS)
def test_a_steps_work_is_as_recorded(name, tmp_path):
    write_counts(name=name, path=tmp_path / "found")
    found = (tmp_path / "found").read_text()
    expected = EXPECTED / f"{name}.txt"
    if os.environ.get("RENEW_COUNTS"):
        expected.write_text(found)
    lines = (expected.read_text().splitlines(), found.splitlines())
    changes = list(difflib.unified_diff(*lines, str(expected), "now", n=0, lineterm=""))
    if changes:
        shown = "\n".join(line for line in changes if not line.startswith("@@"))
        pytest.fail(f"{shown}\n\nIf that is meant, run: {RENEW}", pytrace=False)


def test_the_listing_shows_a_mean_step_by_kernel_or_by_caller():
    lines = {
        ("mm", "a.py:1"): Counter(launched=2, flops=4e9, bytes=2e6),
        ("mm", "b.py:2"): Counter(replayed=6, flops=2e9, bytes=4e6),
    }
    found = counts.Counts({"steps": 2}, lines)
    assert counts.listing(found, False).splitlines()[1].split() == ["1.0", *["3.0"] * 3, "mm"]
    by_caller = counts.listing(found, True).splitlines()[1:]
    assert [line.split()[-1] for line in by_caller] == ["(b.py:2)", "(a.py:1)"]


def alone():
    return Ranks(Collectives(None), Collectives(None), torch.device("cpu"))


def test_the_least_work_of_a_stack():
    sublayers = [dt.nn.Attention(8, 2, 1, window=3), dt.nn.Experts(8, 16, 4, 2)]
    stack = dt.nn.Stack(sublayers, alone())
    attention = 16 * 8 + 8 * 8
    experts = 4 * 3 * 16 * 8
    router = 4 * 8
    pairs = (1 + 2 + 3 + 3 + 3) + (1 + 2)
    least = least_of_step(stack, [Tokens([5, 2], 0)], Recipe(), tp=2)
    assert least.flops == (6 * 7 * (attention + experts // 2 + router) + 12 * pairs * 8) / 2

    weights = 2 * sum(parameter.numel() for parameter in stack.parameters())
    activations = 2 * 7 * ((8 + 16) + (8 + 2 * 2 * 16))
    assert least.bytes == (2 * 2 * (attention + experts + router) + 2 * activations + weights) / 2
    assert activations < weights and least.memory == 2 * weights / 2


def test_the_least_work_counts_labelled_tokens_and_trained_weights():
    model = dt.from_config("tiny", alone())
    head = model.get_output_embeddings().weight.numel()
    parameters = model.num_parameters()
    recipe = Recipe(state_bytes=12)
    some = least_of_step(model, [Tokens([8], 2)], recipe, dp=4)
    more = least_of_step(model, [Tokens([8], 7)], recipe, dp=4)
    assert more.flops - some.flops == 6 * 5 * head
    assert some.memory == 2 * parameters + (12 + 2) * parameters / 4

    model.requires_grad_(False)
    attention = 12 * 36 * model.config.hidden_size * model.config.num_hidden_layers
    frozen = least_of_step(model, [Tokens([8], 2)], recipe)
    assert 3 * (frozen.flops - attention) == 2 * (some.flops - attention)


def test_the_least_work_of_generating_counts_a_shared_prompt_once():
    model = dt.from_config("tiny", alone())
    config = model.config
    head = model.get_output_embeddings().weight.numel()
    matrices = sum(each.numel() for each in model.layers.parameters() if each.ndim > 1)
    layers = config.num_hidden_layers
    # Two sequences gain 3 tokens each on a prompt of 4, so the passes see 4, 6 and 8 tokens.
    least = least_of_inference(model, Inference(Tokens([6, 6], 6, repeated=[4]), new=3))
    pairs = (1 + 2 + 3 + 4) + 2 * (5 + 6)
    assert least.flops == 2 * (8 * matrices + 6 * head) + 4 * pairs * config.hidden_size * layers

    per_token = 2 * 2 * config.num_key_value_heads * config.head_dim * layers
    assert least.bytes == 3 * 2 * (matrices + head) + per_token * (8 + 4 + 6)
    assert least.memory == 2 * model.num_parameters() + 8 * per_token
