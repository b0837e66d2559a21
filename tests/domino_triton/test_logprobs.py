"""Log-probabilities and entropies of tokens, against a softmax over transformers' logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import domino_triton as dt
from tests.compare import assert_close
from tests.domino_triton.test_ordering import shuffled
from tests.ranks import devices, mesh, on_ranks, rank
from tests.reference import (
    assert_same_tensors,
    config_of,
    gradients_of,
    ours_like,
    padded_batch,
    reference_model,
    same_normal,
    tokens,
)

WIDE = {"vocab_size": 1100}  # several blocks a rank, the last of them short


def from_logits(reference, batch, temperature):
    log_p = (reference(**batch | {"labels": None}).logits[:, :-1] / temperature).log_softmax(-1)
    labels = batch["labels"][:, 1:]
    results = (
        log_p.gather(2, labels.clamp(min=0)[..., None])[..., 0],
        -(log_p.exp() * log_p).sum(-1),
    )
    return [F.pad(each * (labels != -100), (1, 0)) for each in results]


def wide_batch(rows=3):
    batch = padded_batch(rows)
    batch["labels"] = (batch["labels"] * 10).clamp(min=-100)
    batch["labels"][0, :5] = -100
    return batch


def assert_as_from_logits(model, reference, temperature, used=(0, 1), **options):
    batch = wide_batch()
    weights = same_normal(2, 3, 17)
    out = model(**batch, temperature=temperature, **options)
    got = (out.token_logprobs, out.token_entropy)
    want = from_logits(reference, batch, temperature)
    for each, results in (model, got), (reference, want):
        each.zero_grad()
        sum((results[n].cpu() * weights[n]).sum() for n in used).backward()
    assert_close(torch.stack(got), torch.stack(want), 1e-4)
    assert_close(out.loss, -want[0].sum() / want[0].count_nonzero(), 1e-4)
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


@devices
@pytest.mark.parametrize("tp", [1, 2, 3])
@on_ranks(lambda p: p["tp"])
def test_values_and_gradients_at_a_temperature(device, tp):
    link = mesh(tp, device)
    for family in "llama", "qwen3":  # tied, and not
        reference = reference_model(family, **WIDE)
        model = ours_like(reference, link)
        for temperature, used, keep_logits in (
            (1, [0], False),
            (0.7, [1], False),
            (1.5, [0, 1], True),
        ):
            assert_as_from_logits(model, reference, temperature, used, keep_logits=keep_logits)


@on_ranks(2)
def test_blocks_in_shuffled_orders():
    ranks = shuffled(2)
    reference = reference_model("llama", **WIDE)
    for overlap, recompute in (
        (dt.Overlap(3, 2), "sublayers"),
        (dt.Overlap(2, sharded=False), "off"),
    ):
        assert_as_from_logits(
            ours_like(reference, ranks, overlap=overlap, recompute=recompute), reference, 0.7
        )


@on_ranks(4)
def test_a_replicas_own_loss_has_its_gradient_averaged_over_dp():
    reference = reference_model("qwen3", **WIDE)
    model = ours_like(reference, mesh(2))
    batch = wide_batch(4)
    own = {name: tensor.chunk(2)[rank() // 2] for name, tensor in batch.items()}
    model(**own).token_logprobs.sum(1).square().mean().backward()
    from_logits(reference, batch, 1)[0].sum(1).square().mean().backward()
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


@on_ranks(1)
def test_no_tensor_holds_more_than_a_block_of_the_logits():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(
                [self.size, *(t.numel() for t in pytree.tree_leaves(result) if torch.is_tensor(t))]
            )
            return result

    config = config_of("qwen3", vocab_size=8192, num_hidden_layers=1)
    ids = tokens(16, 32)
    model = dt.from_config(config, mesh(), overlap=dt.Overlap(1))
    sizes = []
    for keep_logits in False, False, True:
        with Largest() as largest:
            out = model(ids, labels=ids, keep_logits=keep_logits)
            (out.token_logprobs + out.token_entropy).sum().backward()
        sizes.append(largest.size / (ids.numel() * 8192))
    assert sizes == [1 / 4, 1 / 8, 1]  # a block of rows, and once that was in vain, of columns


@on_ranks(1)
def test_a_temperature_that_means_nothing_is_refused():
    model = dt.from_config("tiny", mesh())
    ids = tokens(1, 5)
    for temperature in 0, -1.0, float("nan"), float("inf"), "1":
        with pytest.raises(ValueError, match="not a positive number"):
            model(ids, labels=ids, temperature=temperature)
    with pytest.raises(ValueError, match="need labels"):
        model(ids, temperature=0.5)
