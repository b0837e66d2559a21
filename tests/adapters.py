"""peft on the small reference models, as the independent reference for adapters."""

import copy
import tempfile
import warnings

import peft
import torch
from safetensors.torch import save_file

import domino_triton as dt
from tests.compare import assert_close
from tests.reference import assert_same_tensors, ours_like, reference_model


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options)


def with_peft(base, config):
    """Moves every trainable tensor from its initial value, so that its gradient counts."""
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.manual_seed(2)
        model = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config))
        model.peft_config["default"].base_model_name_or_path = None  # It is a folder that is gone.
        for parameter in trainable(model):
            if parameter.any():
                parameter.mul_(1.1)
            else:
                parameter.normal_(0, 0.1)
    return model


def adapted_pair(family, mesh, config=None, base=None, **options):
    """Ours and peft's, with one adapter, which reaches ours through peft's folder."""
    base = base or reference_model(family)
    theirs = with_peft(base, config or lora())
    model = ours_like(base, mesh, **options)
    with tempfile.TemporaryDirectory() as folder:
        # The model's own method is slow, for its model card.
        theirs.peft_config["default"].save_pretrained(folder)
        tensors = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
        save_file(
            {name: tensor.clone() for name, tensor in tensors.items()},
            f"{folder}/adapter_model.safetensors",
        )
        model.load_adapter(folder)
    return model, theirs


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def our_name(name):
    return (
        name.removeprefix("base_model.model.")
        .replace(".default", "")
        .replace(".modules_to_save", "")
    )


def peft_gradients(theirs):
    named = theirs.named_parameters(remove_duplicate=False)
    gradients = {
        our_name(name): parameter.grad for name, parameter in named if parameter.grad is not None
    }
    for name, module in theirs.named_modules():
        # A tied head's trainable tokens are the embedding's.
        if getattr(module, "tied_adapter", None):
            del gradients[our_name(f"{name}.trainable_tokens_delta")]
    return {
        name.replace(".token_adapter.base_layer", ""): gradient
        for name, gradient in gradients.items()
    }


def assert_same_gradients(model, theirs, tolerance=1e-4):
    got = dt.full_gradients(model)
    want = peft_gradients(theirs)
    assert got.keys() == want.keys()
    assert_same_tensors(got, want, tolerance)


def assert_like_peft(model, theirs, batch, tolerance=1e-4):
    for each in model, theirs:
        each.zero_grad()
    want = theirs(**batch).loss
    want.backward()
    got = model(**batch).loss
    got.backward()
    assert_close(got, want, tolerance, "loss")
    assert_same_gradients(model, theirs, tolerance)
