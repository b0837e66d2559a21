"""What the doctor finds by trying: collectives, gradients and a captured graph. Every function is collective."""

import os
from functools import partial

import torch
import torch.distributed as dist

from ...graphs.step import WARM_UP, Graphed
from ...models.configs import load_config
from ...planning.overlap import Overlap
from ...scheduler.collectives import Collectives
from ...scheduler.hazards import Hazard
from ...scheduler.links import KINDS
from ...sharding.ranks import Ranks
from ...tuning.timing import elapsed_ms
from ..trial import Trial
from ..verify import agrees
from .machines import Machines
from .report import Finding, name_ranks

SMALL = 2**12  # bytes
WRONG_SUMS = (
    "run nccl-tests on these cards; if NCCL_P2P_DISABLE=1 cures it, turn off ACS or the IOMMU"
)
REPORT_IT = "report it as a bug, with these lines"


def _is_right(group: Collectives, device: torch.device, values: int) -> bool:
    """Of each kind of collective, on small whole numbers, whose sums are exact."""
    row, rows = (
        torch.arange(values, device=device) % 251.0,
        torch.arange(group.size, device=device)[:, None],
    )
    total = (row + rows) * group.size + rows.sum()
    summed, scattered = (
        group.all_reduce(row + rows + group.rank),
        group.reduce_scatter(row + rows + group.rank),
    )
    gathered = group.stack(row + group.rank)
    return (
        summed.equal(total) and scattered.equal(group.shard(total)) and gathered.equal(row + rows)
    )


def _slowest_ms(machines: Machines, group: Collectives, kind: str, size: int) -> float:
    device = machines.ranks.device
    call = partial(
        getattr(group, kind), torch.zeros(group.size, size // 4 // group.size, device=device)
    )
    elapsed_ms(call, 2, device)
    return max(machines.everyones(elapsed_ms(call, 10 if machines.gpu else 3, device)))


def collectives(machines: Machines) -> Finding:
    ranks, large, lines, wrong = machines.ranks, 2**26 if machines.gpu else 2**22, [], []
    for name, group in ("tp", ranks.tp), ("dp", ranks.dp):
        if group.size == 1:
            continue
        right = machines.everyones(_is_right(group, ranks.device, large // 4 // group.size))
        if misled := [rank for rank, each in enumerate(right) if not each]:
            wrong.append(
                Hazard(
                    f"{name} collectives gave wrong values on {name_ranks(misled)}",
                    WRONG_SUMS,
                    fatal=True,
                )
            )
        for kind in KINDS:
            short, long = (_slowest_ms(machines, group, kind, size) for size in (SMALL, large))
            times = f"{short:7.3f} ms for {SMALL >> 10} KiB, {long:7.2f} ms for {large >> 20} MiB"
            lines.append(
                f"{name} {kind.replace('_', '-'):14} {times}: {large / long / 1e6:.3g} GB/s"
            )
    return Finding(lines or ["none, with one rank"], wrong)


def _one_layer(ranks: Ranks) -> Trial:
    tp = ranks.tp.size
    sizes = {"num_hidden_layers": 1, "hidden_size": 64 * tp, "intermediate_size": 128 * tp}
    sizes |= {"num_attention_heads": 2 * tp, "num_key_value_heads": tp, "head_dim": 32}
    plan, config = Overlap(2, sharded=tp > 1), load_config("tiny", **sizes)
    return Trial(model="tiny", overrides=sizes, config=config, tp=tp, overlap=plan, shape=(4, 64))


def gradients(machines: Machines) -> Finding:
    os.environ["DOMINO_TRITON_TUNE"] = "0"  # Tuning would take minutes.
    lines, dtype = list[str](), "bfloat16" if machines.gpu else "float32"
    passed = agrees(
        _one_layer(machines.ranks), machines.ranks, dtype, "off", lines.append, listed=1
    )
    fault = Hazard("our gradients differ from transformers'", REPORT_IT, fatal=True)
    return Finding(lines, [] if all(machines.everyones(passed)) else [fault])


def replays_right(step: Graphed, device: torch.device) -> bool:
    """Each call has other values, so a replay that moved nothing would show."""
    inputs = [
        torch.full((2**20,), float(number), device=device) for number in range(1, WARM_UP + 4)
    ]
    right = [step(each).equal(each * dist.get_world_size()) for each in inputs]
    step.release()
    return all(right) and step.replays == 3


def capture(machines: Machines, timeout: float) -> Finding:
    if not machines.gpu:
        return Finding(["not checked: CUDA graphs need a GPU"])
    ranks = machines.ranks
    step = Graphed(
        lambda x: ranks.dp.all_reduce(ranks.tp.all_reduce(x.clone())), timeout, machines.peers
    )
    if all(machines.everyones(replays_right(step, ranks.device))):
        what = (
            "a kernel, with no peers for a collective,"
            if machines.peers is None
            else "an all-reduce"
        )
        return Finding(
            [f"{what} was captured, and gave the right values in {step.replays} replays"]
        )
    return Finding(
        [], [Hazard("a captured all-reduce gave wrong values", "train with --no-graph", fatal=True)]
    )
