"""Two pipeline stages of two tp ranks each. Run it with `torchrun --nproc-per-node 4`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import Schedule1F1B

import domino_triton as dt

HIDDEN = 128
STAGES = 2
MICRO_BATCHES = 4


def make_stage(number: int, mesh: DeviceMesh) -> nn.Module:
    # The parts outside the stack must start out the same on every rank of a stage.
    torch.manual_seed(number)
    stack = dt.nn.Stack([dt.nn.Attention(HIDDEN, 4), dt.nn.MLP(HIDDEN)], mesh, seed=number)
    before = [nn.Embedding(256, HIDDEN)] if number == 0 else []
    after = [nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, 256)] if number == STAGES - 1 else []
    return nn.Sequential(*before, stack, *after)


def loss_of(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


mesh = dt.init(2, pp=STAGES)
number = mesh["pp"].get_local_rank()
model = make_stage(number, mesh).to(mesh.device_type)
# The optimizer clips by the norm of all stages.
optimizer = dt.ShardedOptimizer(model, torch.optim.AdamW, lr=3e-3, clip=1.0)
device = next(model.parameters()).device
stage = dt.PipelineStage(model, number, STAGES, device, group=mesh["pp"].get_group())
schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_of)
text = b"The river ran high that spring, and took the old bridge with it. " * 4
ids = torch.tensor(list(text[:256]), device=device).view(8, 32)


def forward_and_backward() -> list[torch.Tensor]:
    """Runs one batch. On the last stage it returns the loss of each micro-batch."""
    found: list[torch.Tensor] = []
    if stage.is_first:
        schedule.step(ids[:, :-1].contiguous())  # torch 2.11 refuses any other strides.
    else:
        schedule.step(target=ids[:, 1:], losses=found)
    return found


losses = []
for _ in range(12):
    found = forward_and_backward()
    if found:
        losses.append(torch.stack(found).mean().item())
    optimizer.step()
if stage.is_last:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
