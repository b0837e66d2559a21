"""The optimizer's Triton step against torch's, on the same gradients."""

import copy
import warnings

import pytest
import torch

import domino_triton as dt
from domino_triton.kernels import adam
from domino_triton.training import fused_adam
from tests.compare import assert_close, device
from tests.ranks import mesh, on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.main]
CASES = [
    (torch.optim.AdamW, torch.bfloat16, {"weight_decay": 0.3}),
    (
        torch.optim.Adam,
        torch.float32,
        {"weight_decay": 0.1, "amsgrad": True, "maximize": True, "betas": (0.0, 0.5)},
    ),
    (torch.optim.AdamW, torch.float16, {"lr": torch.tensor(0.02), "eps": 1e-3}),
]


@on_ranks(2)
def test_steps_follow_torchs_through_clipping_a_skip_freezing_and_a_load():
    def pair_of_steps(number):
        for model, optimizer in pairs:
            for index, parameter in enumerate(model):
                values = torch.randn(
                    parameter.shape, generator=torch.Generator().manual_seed(10 * number + index)
                )
                values = values * (torch.inf if number == 2 else 10.0**-number)
                parameter.grad = values.to(parameter) if parameter.requires_grad else None
            fused_adam.on_gpu = lambda tensor, ours=optimizer is pairs[0][1]: ours
            before = len(launches)
            optimizer.step()
            assert len(launches) - before == (2 if optimizer is pairs[0][1] else 0)
            assert all(parameter.grad is None for parameter in model)
        for got, want in zip(*(optimizer.slices.values() for _, optimizer in pairs), strict=True):
            assert_close(got.master, want.master, 2e-6)
            assert torch.equal(
                got.parameter.view(-1)[got.start :][: len(got.master)], got.master.to(got.parameter)
            )
            for name, value in pairs[1][1].state.get(want.master, {}).items():
                assert_close(pairs[0][1].state[got.master][name], value, 2e-6, name)

    def built(start, kind, options):
        model = copy.deepcopy(start)
        groups = [{"params": list(model[:2])}, {"params": list(model[2:]), "lr": 0.05}]
        return model, dt.ShardedOptimizer(
            model,
            kind,
            params=groups,
            clip=1.0,
            fused=True,
            bucket_bytes=2000,
            **{"lr": 0.01} | options,
        )

    warnings.filterwarnings("ignore", "skipped an optimizer step")
    mesh(1, device())
    launches = []
    launch = adam.step
    adam.step = lambda *given: launches.append(launch(*given))
    for kind, dtype, options in CASES:
        sizes = (3, adam.BLOCK), (7,), (50, 9), (1,)
        start = torch.nn.ParameterList(torch.randn(size) for size in sizes).to(device(), dtype)
        options = {
            key: value.to(device()) if key == "lr" else value for key, value in options.items()
        }
        pairs = [built(start, kind, options) for _ in range(2)]
        for number in range(5):
            for model, optimizer in pairs:
                model[1].requires_grad_(number != 1)
                if number == 4:
                    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            pair_of_steps(number)
        assert pairs[0][1].notice.count == 1
    next(iter(pairs[0][1].state.values()))["exp_avg"] = torch.zeros(5, device=device())
    with pytest.raises(ValueError, match="exp_avg does not fit"):
        pair_of_steps(5)
