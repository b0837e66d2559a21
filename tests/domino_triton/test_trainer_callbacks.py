"""Callbacks that use the model on some ranks alone."""

import pytest
import torch
import transformers

import domino_triton as dt
from tests.compare import assert_close
from tests.domino_triton.test_trainer import build
from tests.ranks import mesh, on_ranks, rank
from tests.reference import ours_like, reference_model
from tests.trainers import settings

IDS = torch.arange(5, 13)[None]


def trainer_with(link, folder, event, action, family="llama", **changes):
    """`action` takes the trainer. Only the ranks that have one get the callback."""
    model = ours_like(reference_model(family, num_hidden_layers=1), link)
    trainer = build(dt.Trainer, model, settings(folder, link["dp"].size(), max_steps=2, **changes))
    if action is not None:
        callback = transformers.TrainerCallback()
        setattr(callback, event, lambda *arguments, **named: action(trainer))
        trainer.add_callback(callback)
    return trainer


def losses_of(trainer):
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.parametrize(
    ("device", "tp"),
    [
        ("cpu", 1),
        pytest.param("cpu", 2, marks=pytest.mark.slow),
        pytest.param("cuda", 1, marks=pytest.mark.gpu),
    ],
)
@on_ranks(lambda p: 2 * p["tp"])
def test_the_first_replica_alone_can_call_the_model(device, tp, tmp_path):
    def look(trainer):
        with torch.no_grad():
            found.append((trainer.model(IDS).logits, trainer.model(IDS, labels=IDS).loss))
        if event == "on_step_begin":
            trainer.log({"looked": len(found)})

    link = mesh(tp, device)
    first = link["dp"].get_local_rank() == 0
    want = losses_of(trainer_with(link, tmp_path, None, None, "mixtral"))
    for event in "on_step_begin", "on_optimizer_step", "on_log", "on_step_end":
        found = []
        trainer = trainer_with(link, tmp_path, event, look if first else None, "mixtral")
        assert losses_of(trainer) == pytest.approx(want, rel=1e-6), event
        assert len(found) >= 2 or not first
    reference = reference_model("mixtral", num_hidden_layers=1)
    reference.load_state_dict(dt.full_state_dict(trainer.model))
    if first:
        assert_close(found[-1][0], reference(IDS).logits, 1e-4)
        assert_close(found[-1][1], reference(IDS, labels=IDS).loss, 1e-4)


@on_ranks(2)
def test_a_call_alone_may_be_followed_by_a_barrier_or_come_after_training(tmp_path):
    @torch.no_grad()
    def look(trainer):
        if rank() == 0:
            found.append(trainer.model(IDS).logits)
        torch.distributed.barrier()
        if rank() == 1:
            found.append(trainer.model(IDS, labels=IDS).loss)
        trainer.accelerator.wait_for_everyone()

    link = mesh(1)
    found = []
    trainer_with(link, tmp_path, "on_step_end", look).train()
    assert len(found) == 2
    trainer = trainer_with(link, tmp_path, None, None)
    trainer.train()
    if rank() == 0:
        assert torch.equal(trainer.model.eval()(IDS).logits, found[-1])


@pytest.mark.slow
@on_ranks(2)
def test_what_needs_other_ranks_is_refused_on_all_unless_all_do_it(tmp_path):
    def caught(trainer):
        with pytest.raises(ValueError, match="on_step_end"):
            trainer.evaluate()

    collective = [
        lambda trainer: trainer.model(IDS, labels=IDS),
        lambda trainer: trainer.evaluate(),
        lambda trainer: trainer.save_model(tmp_path / "alone"),
        lambda trainer: trainer.model.save_pretrained(tmp_path / "alone"),
        lambda trainer: dt.save_checkpoint(tmp_path / "alone", trainer.model),
    ]
    within_tp = [
        torch.no_grad()(lambda trainer: trainer.model(IDS)),
        lambda trainer: dt.full_state_dict(trainer.model),
    ]
    cases = [
        (mesh(1), collective, "only some dp replicas"),
        (mesh(2), collective + within_tp, "only some ranks of a tp"),
    ]
    for link, actions, message in cases:
        for action in *actions, caught:
            trainer = trainer_with(link, tmp_path, "on_step_end", action if rank() == 0 else None)
            with pytest.raises(ValueError, match=f"on_step_end .* {message}"):
                trainer.train()
    assert not (tmp_path / "alone").exists()
    for link, actions, _ in cases:

        def everything(trainer, actions=actions):
            for action in actions if trainer.state.global_step == 1 else ():
                action(trainer)

        trainer = trainer_with(link, tmp_path, "on_step_end", everything)
        assert trainer.train().global_step == 2


@on_ranks(2)
def test_a_call_alone_from_a_subclass_is_refused_on_all_ranks(tmp_path):
    """No callback is known, so the weights have not been gathered for it."""

    class Looking(dt.Trainer):
        def log(self, *arguments):
            if rank() == 0:
                with torch.no_grad():
                    self.model(IDS)

    model = ours_like(reference_model("llama", num_hidden_layers=1), mesh(1))
    with pytest.raises(
        ValueError, match="in a forward pass without labels while another is in a trainer's loop"
    ):
        build(Looking, model, settings(tmp_path, 2)).train()
