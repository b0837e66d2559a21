"""Modules that a user attaches to a model keep their names in every save."""

import json
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import domino_triton as dt
from domino_triton.models.loading import load_weights
from domino_triton.training.unpack import export_checkpoint
from tests.adapters import lora, peft_gradients
from tests.compare import assert_close
from tests.ranks import mesh, on_ranks, rank
from tests.reference import (
    EAGER,
    assert_same_tensors,
    config_of,
    ours_like,
    reference_model,
    tokens,
)

PINNED = Path(__file__).parent / "checkpoint_v1_attached"
IDS = tokens(2, 7)
ATTACHED = {
    "temperature",
    "value_head.weight",
    "value_head.bias",
    "critic.mlp.0.weight",
    "critic.mlp.0.bias",
    "critic.mlp.1.weight",
    "critic.mlp.1.bias",
    "critic.mlp.1.running_mean",
    "critic.mlp.1.running_var",
    "critic.mlp.1.num_batches_tracked",
    "critic.lora_A.weight",
    "layers.1.probe.weight",
    "layers.1.probe.bias",
    "projector.weight",
    "projector.bias",
}


class Critic(nn.Module):
    """Its parts have names that an export renames or leaves out among a model's own."""

    def __init__(self, hidden):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(hidden, 3), nn.BatchNorm1d(3))
        self.lora_A = nn.Linear(3, 1, bias=False)

    def forward(self, hidden):
        return self.lora_A(self.mlp(hidden))


def attach(model, layers, seed=0):
    """Works on transformers' models too."""
    torch.manual_seed(seed)
    hidden = model.config.hidden_size
    model.temperature = nn.Parameter(torch.rand(()) + 1)
    model.value_head = nn.Linear(hidden, 1)
    model.critic = Critic(hidden)
    layers[1].probe = nn.Linear(hidden, 2)
    return model


def with_everything(link, family="llama", seed=0):
    model = dt.from_config(config_of(family), link, seed=seed)
    attach(model, model.layers, seed)
    model.projector = dt.nn.ColumnParallelLinear(model.config.hidden_size, 6, link)
    return model


def attached_loss(model, layers, hidden):
    hidden = hidden.flatten(0, 1)
    outputs = [model.value_head(hidden), model.critic(hidden), layers[1].probe(hidden)]
    return sum((output - 1).square().mean() for output in outputs) * model.temperature


def loss_of(model):
    out = model(IDS, labels=IDS)
    loss = out.loss + attached_loss(model, model.layers, out.last_hidden_state)
    if not hasattr(model, "projector"):
        return loss
    own = model.projector(out.last_hidden_state).square().sum() / 100
    return loss + own + (model.ranks.tp.all_reduce(own.detach().clone()) - own.detach())


def train(model, optimizer, steps, loss_of=loss_of):
    losses = []
    for _ in range(steps):
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def optimizer_of(model, sharded):
    if sharded:
        return dt.ShardedOptimizer(model, lr=1e-2, eps=1e-3)
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)


def assert_equal(got, want):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert got[name].dtype == tensor.dtype, name
        assert torch.equal(got[name], tensor), name


@on_ranks(2)
def test_state_dicts_gradients_and_checkpoints_have_them_by_path(tmp_path):
    split = mesh(2)
    whole = mesh(1)
    model = with_everything(split)
    weights = dt.full_state_dict(model)
    assert weights.keys() - reference_model("llama").state_dict().keys() == ATTACHED
    assert weights["projector.weight"].shape == (6, 72)

    other = with_everything(whole, seed=1)
    dt.load_full_state_dict(other, weights)
    assert torch.equal(other.layers[1].probe.weight, model.layers[1].probe.weight)
    loss_of(model).backward()
    loss_of(other).backward()
    gradients = dt.full_gradients(model)
    assert_same_tensors(gradients, dt.full_gradients(other))
    assert torch.equal(gradients["value_head.weight"], model.value_head.weight.grad)
    assert torch.equal(gradients["temperature"], model.temperature.grad)

    for sharded, first, second in (True, whole, split), (False, split, whole):
        model = with_everything(first)
        optimizer = optimizer_of(model, sharded)
        train(model, optimizer, 2)
        dt.save_checkpoint(tmp_path, model, optimizer)
        resumed = with_everything(second, seed=1)
        resumed_optimizer = optimizer_of(resumed, sharded)
        dt.load_checkpoint(tmp_path, resumed, resumed_optimizer)
        assert_equal(dt.full_state_dict(resumed), dt.full_state_dict(model))
        assert_close(train(resumed, resumed_optimizer, 3), train(model, optimizer, 3), 1e-4)

    with pytest.raises(ValueError, match=r"has critic\.lora_A\.weight, which this model lacks"):
        dt.load_checkpoint(tmp_path, dt.from_config(config_of("llama"), split))


@on_ranks(2)
def test_exports_have_them_and_transformers_still_loads_the_model(tmp_path):
    link = mesh(2)
    model = with_everything(link, "mixtral")
    loss_of(model)  # It moves the buffers.
    weights = dt.full_state_dict(model)
    model.save_pretrained(tmp_path / "saved")
    dt.save_checkpoint(tmp_path / "saves", model)
    exported = tmp_path / f"exported {rank()}"
    export_checkpoint(tmp_path / "saves", exported, torch.float32)
    for folder in tmp_path / "saved", exported:
        stored = load_file(folder / "model.safetensors")
        assert_equal({n: stored[n] for n in ATTACHED}, {n: weights[n] for n in ATTACHED})

    theirs = transformers.AutoModelForCausalLM.from_pretrained(exported, **EAGER)
    assert_equal(theirs.state_dict(), {n: weights[n] for n in weights.keys() - ATTACHED})
    with pytest.warns(UserWarning, match=r"also has critic\.lora_A\.weight"):
        plain = dt.from_pretrained(tmp_path / "saved", link)
    assert_equal(dt.full_state_dict(plain), theirs.state_dict())
    other = with_everything(link, "mixtral", seed=1)
    load_weights(other, tmp_path / "saved")  # as a Trainer loads its best model
    assert_equal(dt.full_state_dict(other), weights)

    half = dt.from_config("tiny", link, dtype=torch.bfloat16)
    half.temperature = nn.Parameter(torch.ones(()))
    half.save_pretrained(tmp_path / "half")
    assert json.loads((tmp_path / "half/config.json").read_text())["dtype"] == "bfloat16"


def loss_in_peft(model, layers):
    out = model(input_ids=IDS, labels=IDS, output_hidden_states=True)
    return out.loss + attached_loss(model, layers, out.hidden_states[-1])


@pytest.mark.filterwarnings("ignore:the adapter leaves out temperature")
@on_ranks(2)
def test_modules_to_save_trains_them_as_peft_does(tmp_path):
    link = mesh(2)
    base = reference_model("gpt2")
    model = ours_like(base, link)
    attach(model, model.layers)
    attach(base, base.transformer.h)
    saved = ["value_head", "critic", "probe"]
    model.add_adapter(lora(modules_to_save=saved, init_lora_weights=False))
    assert not model.temperature.requires_grad
    with model.disable_adapter():
        before = loss_of(model)
    train(model, optimizer_of(model, sharded=True), 2)
    model.save_pretrained(tmp_path)

    with model.disable_adapter():
        assert_close(loss_of(model), before)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    loaded = ours_like(reference_model("gpt2"), link)
    with pytest.raises(ValueError, match=r"has 'critic', .* attach it to the model first"):
        loaded.load_adapter(tmp_path)
    attach(loaded, loaded.layers).load_adapter(tmp_path)
    assert_equal(dt.full_state_dict(loaded), dt.full_state_dict(model))

    want = loss_in_peft(theirs, base.transformer.h)
    got = loss_of(loaded)
    assert_close(got, want, 1e-4)
    assert abs(got - before) > 0.1
    want.backward()
    got.backward()
    gradients = {
        name.replace("transformer.h.1.probe", "layers.1.probe"): gradient
        for name, gradient in peft_gradients(theirs).items()
    }
    assert_same_tensors(dt.full_gradients(loaded), gradients)


@pytest.mark.slow
@on_ranks(2)
def test_an_adapter_keeps_whatever_attached_is_trainable(tmp_path):
    link = mesh(2)
    base = reference_model("llama")

    def attached_to(model, seed):
        attach(model, model.layers, seed)
        model.heads = nn.ModuleList([nn.Linear(2, 2)])
        model.projector = dt.nn.ColumnParallelLinear(72, 6, link)
        return model

    model = ours_like(base, link)
    model.add_adapter(lora(init_lora_weights=False))
    attached_to(model, seed=0).teacher = nn.Linear(2, 2).requires_grad_(False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.save_pretrained(tmp_path)
    messages = [str(warning.message) for warning in caught]
    assert any("has temperature, which load_adapter reads" in each for each in messages)
    assert any("leaves out teacher.weight, teacher.bias" in each for each in messages)
    del model.teacher
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    names = ["critic", "heads.0", "layers.1.probe", "projector", "value_head"]
    assert settings["modules_to_save"] == names

    loaded = attached_to(ours_like(base, link), seed=1)
    temperature = loaded.temperature
    del loaded.temperature
    with pytest.raises(ValueError, match=r"has temperature, .* attach it to the model first"):
        loaded.load_adapter(tmp_path)
    loaded.temperature = temperature
    loaded.load_adapter(tmp_path)
    weights = dt.full_state_dict(model)
    assert_equal(dt.full_state_dict(loaded), weights)
    assert loaded.num_parameters(only_trainable=True) == model.num_parameters(only_trainable=True)

    attach(base, base.model.layers, seed=1)
    base.heads = nn.ModuleList([nn.Linear(2, 2)])
    base.projector = nn.Linear(72, 6)
    merged = peft.PeftModel.from_pretrained(base, tmp_path).merge_and_unload().state_dict()
    for name in ATTACHED - {"temperature"} | {"heads.0.weight"}:
        assert torch.equal(merged[name.replace("layers.", "model.layers.")], weights[name]), name


@on_ranks(2)
def test_names_that_would_collide_are_refused(tmp_path):
    link = mesh(2)
    model = dt.from_config("tiny", link)
    classifier = dt.from_config("tiny", link, num_labels=1)
    for owner, name in [(model, "lm_head"), (model, "model"), (classifier, "lm_head")]:
        with pytest.raises(AttributeError, match=f"{name} names tensors of the model's own"):
            setattr(owner, name, nn.Linear(2, 2))
    for owner, name in [(model, "peft"), (model, "decoder"), (classifier, "score")]:
        with pytest.raises(AttributeError, match=f"a model has its own {name}"):
            owner.add_module(name, nn.Linear(2, 2))
    model.lm_head = model.get_output_embeddings()  # a second name for what it has

    model.norm = nn.LayerNorm(128)
    with pytest.raises(ValueError, match=r"attached norm\.weight into model\.norm\.weight"):
        model.save_pretrained(tmp_path)
    model.heads = nn.ModuleDict({"first": nn.Linear(2, 2)})
    for options, message in [
        ({"modules_to_save": ["heads"]}, "reaches heads, a ModuleDict"),
        ({"target_modules": ["q_proj", "first"]}, r"target_modules has heads\.first"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.add_adapter(lora(**options))
    model.add_adapter(lora())
    model.norm.requires_grad_()
    with pytest.raises(ValueError, match=r"module 'norm' to mean model\.norm too"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@on_ranks(2)
def test_a_checkpoint_keeps_what_the_base_lacks_and_refuses_another_head(tmp_path):
    link = mesh(2)

    def adapted(seed, task_type=None, **head):
        model = dt.from_config("tiny", link, seed=seed, num_hidden_layers=1, **head)
        torch.manual_seed(seed)
        model.value_head = nn.Linear(128, 1)
        model.add_adapter(lora(task_type=task_type, target_modules=["q_proj"]))
        return model

    for task_type in None, "SEQ_CLS":
        model = adapted(0, task_type, num_labels=2)
        dt.save_checkpoint(tmp_path / "classifier", model, frozen=False)
        resumed = adapted(1, task_type, num_labels=2)
        dt.load_checkpoint(tmp_path / "classifier", resumed)
        want = dt.full_state_dict(model)
        for name, tensor in dt.full_state_dict(resumed).items():
            if tensor.ndim == 2:
                of_base = name.startswith("model.") and "lora" not in name
                assert torch.equal(tensor, want[name]) != of_base, name

    dt.save_checkpoint(tmp_path / "language", adapted(0), frozen=False)
    with pytest.raises(ValueError, match=r"is of a CausalLM, .* without num_labels"):
        dt.load_checkpoint(tmp_path / "language", resumed)
    with pytest.raises(ValueError, match=r"is of a SequenceClassifier, .* with num_labels"):
        dt.load_checkpoint(tmp_path / "classifier", adapted(0))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(8))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, hidden):
        self.calls += 1
        return hidden * self.gain * self.calls


def pinned_model(link, seed):
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    model = dt.from_config("tiny", link, seed=seed, **sizes, **heads, **ids)
    torch.manual_seed(seed)
    model.temperature = nn.Parameter(torch.rand(()))
    model.value_head = nn.Linear(8, 1)
    model.layers[0].probe = Gain()
    return model


def pinned_loss(model):
    out = model(IDS % 8, labels=IDS % 8)
    values = model.value_head(model.layers[0].probe(out.last_hidden_state))
    return out.loss + (values * model.temperature - 1).square().mean()


@on_ranks(2)
def test_version_1_checkpoints_without_the_paths_still_open():
    """bdb653f wrote both, at tp=1 and dp=2.

    "run" is after two steps, and losses.json holds that run's next three. "namesakes" has a second
    linear layer, all ones, whose tensors overwrote those of the first.
    """
    link = mesh(2)
    model = pinned_model(link, seed=1)
    optimizer = optimizer_of(model, sharded=True)
    dt.load_checkpoint(PINNED / "run", model, optimizer)
    want = torch.tensor(json.loads((PINNED / "losses.json").read_text()))
    assert_close(train(model, optimizer, 3, pinned_loss), want, 1e-5)

    model = pinned_model(link, seed=1)
    model.second = nn.Linear(8, 1)
    before = model.value_head.weight.clone()
    with pytest.warns(
        UserWarning, match=r"stored value_head\.(weight|bias) and second\.\w+ as one"
    ):
        dt.load_checkpoint(PINNED / "namesakes", model)
    assert torch.equal(model.value_head.weight, before)
    assert torch.equal(model.second.weight, torch.ones(1, 8))
    assert torch.equal(model.layers[0].probe.gain, pinned_model(link, seed=0).layers[0].probe.gain)


@on_ranks(1)
def test_an_attached_parameter_does_not_set_the_type_of_the_matmuls():
    model = dt.from_config("tiny", mesh(), dtype=torch.bfloat16)
    want = model(IDS).logits
    model.temperature = nn.Parameter(torch.ones(()))
    got = model(IDS).logits
    assert got.dtype == torch.bfloat16
    assert torch.equal(got, want)
