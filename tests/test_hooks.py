"""Hooks on layers and on the embedding, against the same hooks on transformers' model."""

import warnings
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch
import transformers
from transformers.integrations.neftune import activate_neftune

import domino_triton as dt
from domino_triton.planning.overlap import BLOCKING, DOMINO
from domino_triton.sharding.ranks import ranks_of
from tests.adapters import adapted_pair, assert_same_gradients, lora
from tests.compare import assert_close
from tests.domino_triton.test_graphs import training
from tests.ranks import gathered, mesh, on_ranks, rank
from tests.reference import (
    VOCABULARY,
    assert_parity,
    assert_same_tensors,
    config_of,
    gradients_of,
    ours_like,
    padded_batch,
    ragged_batch,
    reference_model,
    same_normal,
    tokens,
)
from tests.trainers import assert_same_logs, finish, settings

PLACES = ("embedding", "0", "1")


def module_at(model, place):
    if place == "embedding":
        return model.get_input_embeddings()
    names = (f"layers.{place}", f".h.{place}")
    return next(module for name, module in model.named_modules() if name.endswith(names))


class Probe(ExitStack):
    """Hooks of every kind, which change what passes, and keep it for a loss of their own."""

    def __init__(self, model, places):
        super().__init__()
        self.shift = same_normal(model.config.hidden_size).to(model.device).requires_grad_()
        self.seen = {}
        self.outputs = []
        for place in places:
            module = module_at(model, place)
            before = partial(self.before, place)
            self.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            self.enter_context(module.register_forward_hook(partial(self.after, place)))
            self.enter_context(module.register_full_backward_hook(partial(self.backward, place)))

    def note(self, name, tensor):
        assert name not in self.seen
        self.seen[name] = tensor.detach().clone()

    def before(self, place, module, args, kwargs):
        x, *rest = args
        self.note(f"{place} input", x)
        changed = x.tanh() if x.is_floating_point() else (x + 1) % VOCABULARY
        return (changed, *rest), kwargs

    def after(self, place, module, args, output):
        self.note(f"{place} output", output)
        self.outputs.append(output)
        return output * 0.9 + self.shift

    def backward(self, place, module, d_inputs, d_outputs):
        self.note(f"{place} output gradient", d_outputs[0])
        if d_inputs[0] is not None:
            return (d_inputs[0] * 1.5, *d_inputs[1:])


def probed(model, batch, places):
    """Takes both passes, and returns the loss and all that the hooks saw at real tokens."""
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    real = real.to(model.device)
    with Probe(model, places) as probe, warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "Full backward hook is firing")  # on integer ids
        loss = model(**batch, use_cache=False).loss
        loss = loss + sum(0.01 * (each.square().mean(2) * real).mean() for each in probe.outputs)
        loss.backward()
    seen = {name: tensor[real] for name, tensor in probe.seen.items()}
    return seen | {"loss": loss, "shift gradient": probe.shift.grad}


def assert_same_probes(model, reference, batch, places=PLACES):
    model.zero_grad()
    reference.zero_grad()
    got = probed(model, batch, places)
    want = probed(reference, batch, places)
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert_close(got[name], tensor, 1e-4, f"{name} with hooks on {places}")


def assert_hooked_parity(model, reference, batch, places=PLACES):
    assert_same_probes(model, reference, batch, places)
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


def packed_batch():
    ids = tokens(1, 12)
    positions = torch.cat([torch.arange(5), torch.arange(7)])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(lambda p: p["tp"])
def test_hooks_see_and_change_what_they_do_in_transformers(tp):
    link = mesh(tp)
    reference = reference_model("llama")  # It is tied.
    model = ours_like(reference, link)
    assert_parity(model, reference, padded_batch())
    single = model.program
    for places in PLACES, ["embedding"], ["0"], ["1"]:
        assert_hooked_parity(model, reference, padded_batch(), places)
    assert_hooked_parity(model, reference, packed_batch())
    assert_parity(model, reference, padded_batch())
    assert model.program is single

    batch = ragged_batch([9, 4], left=True)
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    # Learned positions; a scale inside the embedding and one after it; post-norms; routers' losses.
    for family, options in (
        ("gpt2", {"overlap": BLOCKING}),
        ("gemma2", {"recompute": "sublayers"}),
        ("granitemoe", {"recompute": "regather"}),
        ("olmoe", {"overlap": DOMINO, "recompute": "sublayers"}),
    ):
        reference = reference_model(family)
        model = ours_like(reference, link, **options)
        assert_hooked_parity(model, reference, batch, ["embedding", "1"])


@on_ranks(2)
def test_an_adapter_behind_a_frozen_embedding():
    link = mesh(2)
    model, theirs = adapted_pair("llama", link, lora(trainable_token_indices=[3, 7]))
    assert_same_probes(model, theirs, padded_batch())
    assert_same_gradients(model, theirs)
    with model.disable_adapter(), theirs.disable_adapter():
        assert_same_probes(model, theirs, padded_batch(), ["embedding"])

    def embedding_gradient(model):
        kept = []
        with model.get_input_embeddings().register_forward_hook(lambda *a: kept.append(a[2])):
            loss = model(**padded_batch()).loss
        return kept[0], torch.autograd.grad(loss, kept)[0] if kept[0].requires_grad else None

    model, theirs = adapted_pair("llama", link)
    assert embedding_gradient(model)[1] is None
    model.enable_input_require_grads()
    theirs.enable_input_require_grads()
    for got, want in zip(embedding_gradient(model), embedding_gradient(theirs), strict=True):
        assert_close(got, want, 1e-4)  # at the padding too


@on_ranks(2)
def test_the_first_ranks_random_numbers_count():
    reference = reference_model("qwen3")
    model = ours_like(reference, mesh(2))
    losses = []
    for each, seed in (model, rank()), (reference, 0):
        activate_neftune(each, 5.0)
        module_at(each, "0").register_forward_hook(lambda *a: torch.dropout(a[2], 0.3, True))
        module_at(each, "1").register_forward_pre_hook(lambda _, a: torch.dropout(a[0], 0.3, True))
        torch.manual_seed(seed)
        losses.append(each(**padded_batch()).loss)
        losses[-1].backward()
        torch.manual_seed(seed)
        with torch.inference_mode():
            losses.append(each.eval()(**padded_batch()).loss)
    assert_close(torch.stack(losses[:2]), torch.stack(losses[2:]), 1e-4)
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
    assert len(set(gathered(losses[0].item()))) == 1


@on_ranks(2)
def test_hooks_that_only_watch_leave_the_dropout_masks_alone():
    dropouts = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.2)
    model = ours_like(reference_model("gpt2", **dropouts), mesh(2))

    def step(places):
        model.zero_grad()
        torch.manual_seed(rank())
        with ExitStack() as hooks:
            for place in places:
                hooks.enter_context(module_at(model, place).register_forward_hook(lambda *_: None))
            loss = model(**padded_batch()).loss
        loss.backward()
        return dt.full_gradients(model) | {"loss": loss, "next random number": torch.rand(())}

    want = step([])
    for places in PLACES, ["embedding"], ["1"]:
        assert_same_tensors(step(places), want)


@on_ranks(4)
def test_replicas_accumulate_and_step():
    link = mesh(2)
    replica = ranks_of(link).dp.rank
    for sharded in False, True:
        reference = reference_model("llama")
        model = ours_like(reference, link)
        theirs = torch.optim.SGD(reference.parameters(), lr=0.1)
        if sharded:
            ours = dt.ShardedOptimizer(model, torch.optim.SGD, lr=0.1)
        else:
            ours = torch.optim.SGD(model.parameters(), lr=0.1)
        for places in PLACES, ["0"]:
            for seed, context in enumerate([model.no_sync(), nullcontext()]):
                batch = padded_batch(2, 9, seed)
                probed(reference, batch, places)
                with context:
                    probed(
                        model, {name: each[replica, None] for name, each in batch.items()}, places
                    )
            assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
            for optimizer in ours, theirs:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_tensors(dt.full_state_dict(model), reference.state_dict())


@on_ranks(2)
def test_a_stacks_layers():
    link = mesh(2)
    stack = dt.nn.Stack([dt.nn.MLP(16, 24), dt.nn.Attention(16, 2), dt.nn.MLP(16, 24)], link)
    alone = [dt.nn.Stack([type(each)(**each.options)], link) for each in stack.layers]
    for sublayer, single in zip(stack.layers, alone, strict=True):
        single.layers[0].load_state_dict(sublayer.state_dict())
    mask = ragged_batch([7, 3])["attention_mask"]
    x = same_normal(2, 7, 16).requires_grad_()

    def results(y, parameters):
        return [y, *torch.autograd.grad(y.square().sum(), [x, *parameters])]

    for hooked in [0], [1], [0, 1, 2]:
        want = x
        with ExitStack() as hooks:
            for n, single in enumerate(alone):
                want = single(want, mask)
                if n in hooked:
                    want = want.cos() * mask[..., None]
                    hooks.enter_context(
                        stack.layers[n].register_forward_hook(lambda *a: a[2].cos())
                    )
            got = results(stack(x, mask), stack.parameters())
        parameters = [each for single in alone for each in single.parameters()]
        for ours, theirs in zip(got, results(want, parameters), strict=True):
            assert_close(ours, theirs, 1e-4)


@on_ranks(2)
def test_what_is_refused():
    link = mesh(2)
    model = dt.from_config(config_of("llama"), link)
    classifier = dt.from_config(config_of("llama"), link, num_labels=2)
    for module, instead in (
        (model.layers[1]["mlp"], r"model.layers\[1\]"),
        (model.embedding, "model.get_input_embeddings"),
        (model.head, "last_hidden_state"),
        (model.get_output_embeddings(), "last_hidden_state"),
        (classifier.score, "last_hidden_state"),
    ):
        for register in module.register_forward_hook, module.register_full_backward_hook:
            with pytest.raises(TypeError, match=f"cannot have hooks.*{instead}"):
                register(print)

    ids = tokens(2, 9)
    layer = model.layers[0]
    with_kwargs = partial(layer.register_forward_pre_hook, with_kwargs=True)
    for register, hook, message in (
        (layer.register_forward_hook, lambda *a: (a[2],), "layers.0 gave a tuple"),
        (layer.register_forward_pre_hook, lambda _, a: a[0][:, 1:], r"must stay .* \[2, 9, 72\]"),
        (with_kwargs, lambda _, a, k: (a, {"attention_mask": None}), "no other argument"),
        (model.get_input_embeddings().register_forward_pre_hook, lambda *_: ids - 200, "outside"),
    ):
        with register(hook), pytest.raises(ValueError, match=message):
            model(ids)

    want = classifier(ids).logits
    classifier.layers[1].register_forward_hook(lambda *_: None)
    assert_close(classifier(ids).logits, want)

    for each in model, dt.from_config(config_of("llama"), mesh(1)):
        if rank() == 0:
            each.layers[0].register_forward_hook(print)
        with pytest.raises(ValueError, match="every rank must have hooks on the same layers"):
            each(ids, labels=ids)


@on_ranks(1)
def test_neftune_in_a_trainer(tmp_path):
    reference = reference_model("llama")
    model = ours_like(reference, mesh())
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens(16, 9)]
    options = settings(tmp_path, use_cpu=True, neftune_noise_alpha=15.0, max_steps=2)
    logs = [
        finish(kind(each, transformers.TrainingArguments(**options), train_dataset=rows))
        for kind, each in ((dt.Trainer, model), (transformers.Trainer, reference))
    ]
    assert_same_logs(*logs)


@pytest.mark.gpu
@on_ranks(2)
def test_a_graphed_step_is_captured_anew_with_the_hooks():
    link = mesh(2, "cuda")
    calls = torch.zeros((), device="cuda")

    def count(*_):
        calls.add_(1)

    def losses(wrap, places):
        torch.manual_seed(0)
        model, _, step = training(link, sharded=True)
        step = wrap(step)
        found = [step(tokens(2, 12, n).cuda()).detach().clone() for n in range(3)]
        for place in places:
            module_at(model, place).register_forward_hook(count)
        found += [step(tokens(2, 12, n).cuda()).detach().clone() for n in range(4)]
        return step, torch.stack(found)

    _, want = losses(lambda step: step, [])
    step, got = losses(dt.graphed, ["embedding", "0"])
    assert step.replays > 2 and calls == 2 * 4
    assert_close(got, want, 1e-4)
