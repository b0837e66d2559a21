"""What `get_input_embeddings()` and `get_output_embeddings()` reach, against transformers."""

import copy

import pytest
import torch

import domino_triton as dt
from domino_triton.sharding.full_tensors import placements
from tests.adapters import lora
from tests.ranks import mesh, on_ranks
from tests.reference import (
    FAMILIES,
    VOCABULARY,
    assert_parity,
    ours_like,
    padded_batch,
    reference_model,
)

METHODS = "get_input_embeddings", "get_output_embeddings"


def frozen_names(model):
    frozen = (
        placement
        for parameter, placement in placements(model).items()
        if not parameter.requires_grad
    )
    return {piece.name for placement in frozen for piece in placement.pieces}


@pytest.mark.slow
@on_ranks(1)
def test_every_familys_embeddings_hold_what_transformers_do():
    link = mesh(1)
    for family in FAMILIES:
        reference = reference_model(family)
        model = ours_like(reference, link)
        for method in METHODS:
            ours = getattr(model.requires_grad_(True), method)().requires_grad_(False)
            theirs = getattr(reference.requires_grad_(True), method)().requires_grad_(False)
            assert frozen_names(model) == {
                name for name, p in reference.named_parameters() if not p.requires_grad
            }
            assert (
                list(dict(ours.named_parameters()))
                == list(dict(theirs.named_parameters()))
                == ["weight"]
            )
            assert torch.equal(ours.weight, theirs.weight)


@on_ranks(2)
def test_gpt2s_positions_and_final_norm_train_beside_frozen_embeddings():
    link = mesh()
    for method in METHODS:
        reference = reference_model("gpt2", tie_word_embeddings=False)
        model = ours_like(reference, link)
        for each in model, reference:
            getattr(each, method)().requires_grad_(False)
        assert_parity(model, reference, padded_batch())
        assert {"transformer.wpe.weight", "transformer.ln_f.weight"} < dt.full_gradients(
            model
        ).keys()


@on_ranks(1)
def test_they_follow_a_resize_an_assignment_and_an_adapter():
    model = ours_like(reference_model("gpt2", tie_word_embeddings=False), mesh(1))
    names = list(model.state_dict())
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    assert list(model.state_dict()) == names

    assert model.resize_token_embeddings(VOCABULARY + 2) is embedding
    assert (
        embedding.weight.shape
        == (embedding.num_embeddings, embedding.embedding_dim)
        == (VOCABULARY + 2, 48)
    )
    assert head.weight.shape == (head.out_features, head.in_features) == (VOCABULARY + 2, 48)

    head.weight = replacement = copy.deepcopy(head.weight)
    assert model.head.weight is replacement
    with pytest.raises(AttributeError, match="has no bias"):
        head.bias = torch.nn.Parameter(torch.zeros(VOCABULARY + 2))

    model.add_adapter(lora(trainable_token_indices=[5]))
    assert {name: p.requires_grad for name, p in embedding.named_parameters()} == {
        "weight": False,
        "token_rows": True,
    }
