"""Public checkpoints at tp=2 with two chunks.

The figures are transformers 5.27.1's, in fp32 with dropout off.
"""

import json

import pytest
import torch
import transformers

import domino_triton as dt
from domino_triton.models.files.hub import TOKENIZER_FILES, fetch
from tests.ranks import mesh, on_ranks, rank

pytestmark = pytest.mark.hub

S = (
    "The river ran high that spring, and the miller kept his gates open until the last of the "
    "snow had left the hills."
)
DISTIL = "distilbert/distilgpt2"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M"
LOSS_ON_S = {DISTIL: 4.458349, GPT2: 3.839232, SMOL: 3.399006}
LOSSES_ON_P = {
    DISTIL: [4.873047, 3.593108, 2.477751, 1.658602],
    SMOL: [3.737819, 2.029750, 0.927013, 0.366991],
}
NORMS = {DISTIL: [30.472, 25.448, 20.661], SMOL: [42.987, 39.633, 19.428]}
NORM_TOLERANCE = (
    3e-4  # Adam magnifies rounding: transformers' own third norm moves by 1e-4 between processors.
)


def near(value, tolerance=1e-4):
    return pytest.approx(value, rel=tolerance)


def batch_of(name, texts=(S, "The mill was quiet."), side="right", rows=slice(None)):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        fetch(name, list(TOKENIZER_FILES)), padding_side=side
    )
    tokenizer.pad_token = tokenizer.eos_token
    batch = {
        key: value[rows]
        for key, value in tokenizer(list(texts), padding=True, return_tensors="pt").items()
    }
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def load(name, link, **options):
    return dt.from_pretrained(name, link, overlap=dt.Overlap(chunks=2), **options).eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSS_ON_S)
@on_ranks(2)
def test_losses_norms_and_export(name, tmp_path):
    model = load(name, mesh())
    batch = batch_of(name)
    assert model(**batch_of(name, [S])).loss.item() == near(LOSS_ON_S[name])
    if name not in NORMS:
        return
    assert model(**batch_of(name, side="left")).loss.item() == near(LOSSES_ON_P[name][0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for want, norm in zip(LOSSES_ON_P[name], NORMS[name], strict=False):
        loss = model(**batch).loss
        loss.backward()
        assert loss.item() == near(want) and dt.clip_grad_norm_(model, 1.0).item() == near(
            norm, NORM_TOLERANCE
        )
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    if rank() == 0:
        assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(
            **batch
        ).loss.item() == near(LOSSES_ON_P[name][3])
        assert (tmp_path / "tokenizer.json").read_bytes() == (
            fetch(name, ["tokenizer.json"]) / "tokenizer.json"
        ).read_bytes()
        config = json.loads((tmp_path / "config.json").read_text())
        assert (
            name != SMOL
            or config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 100000
        )


@pytest.mark.slow
@on_ranks(4)
def test_rows_on_different_replicas_then_a_resume_at_tp_1(tmp_path):
    model = load(DISTIL, mesh(2))
    batch = batch_of(DISTIL, rows=slice(rank() // 2, rank() // 2 + 1))
    optimizer = dt.ShardedOptimizer(model, torch.optim.AdamW, lr=1e-4, clip=1.0)
    for step, want in enumerate(LOSSES_ON_P[DISTIL]):
        if step == 2:
            dt.save_checkpoint(tmp_path, model, optimizer)
            model = load(DISTIL, mesh(1))
            batch = batch_of(DISTIL, rows=slice(rank() % 2, rank() % 2 + 1))
            optimizer = dt.ShardedOptimizer(model, torch.optim.AdamW, clip=1.0)
            dt.load_checkpoint(tmp_path, model, optimizer)
        loss = model(**batch).loss
        assert loss.item() == near(want)
        if step < 3:
            loss.backward()
            optimizer.step()
            assert optimizer.grad_norm.item() == near(NORMS[DISTIL][step], NORM_TOLERANCE)


@on_ranks(2)
def test_rows_in_different_micro_batches():
    model = load(DISTIL, mesh())
    losses = [
        model(**batch_of(DISTIL, rows=slice(n, n + 1)), num_items_in_batch=29).loss
        for n in range(2)
    ]
    for loss in losses:
        loss.backward()
    assert (sum(losses).item(), dt.clip_grad_norm_(model, 1.0).item()) == near((4.873047, 30.472))


@on_ranks(1)
def test_bf16_weights_move_at_a_small_rate():
    model = load(SMOL, mesh(), dtype=torch.bfloat16, num_hidden_layers=2)
    batch = batch_of(SMOL)
    optimizer = dt.ShardedOptimizer(model, lr=1e-5)
    weight = model.layers[0]["mlp"].in_weight
    before = weight.detach().clone()
    model(**batch).loss.backward()
    optimizer.step()
    assert (optimizer.slices[weight].master != before.flatten()).float().mean() > 0.99
    assert (
        weight != before
    ).float().mean() < 0.05  # So without masters the rest of the step would be lost.
