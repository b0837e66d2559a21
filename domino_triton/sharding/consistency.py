"""Whether the ranks are doing the same thing: a tp group with one batch, and replicas with the same calls.

Each check is one collective of a fixed size, so it completes whatever the ranks disagree on, and gives all of them the
same fault.
"""

from enum import IntEnum
from types import MappingProxyType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..scheduler.collectives import Collectives, lost_a_peer
from .announcements import announce_collective
from .device_errors import ErrorKind, Messages, refuse

SAMPLES = 256
DRIFT = 0.05  # of the largest sample; rounding can part the ranks' copies of a user's own layers, but by far less
SAME_CALLS = "every replica must make the same calls, so give each as many batches (drop or pad the last ones)"


class Activity(IntEnum):
    FORWARD = 0
    LABELLED = 1
    UNSYNCED = 2
    STEPPING = 3
    READING = 4
    SAVING = 5
    LOADING = 6
    TRAINER = 7

    def __str__(self) -> str:
        return (
            "a forward pass without labels",
            "a forward pass with labels",
            "a forward pass inside no_sync()",
            "the optimizer's step",
            "a read of the weights or gradients",
            "a save",
            "a load",
            "a trainer's loop",
        )[self]


def _out_of_step(pair: int) -> str:
    first, second = map(Activity, divmod(pair, len(Activity)))
    return f"one dp replica is in {first!s} while another is in {second!s}; {SAME_CALLS}"


def _unlike_batches(_: int) -> str:
    return (
        "the ranks of a tp group got different batches, and must get the same one; "
        "choose the data, and seed whatever comes before the stack, by mesh['dp'].get_local_rank()"
    )


MESSAGES: Messages = MappingProxyType(
    {ErrorKind.OUT_OF_STEP: _out_of_step, ErrorKind.UNLIKE_BATCHES: _unlike_batches}
)


def digest(integers: Tensor) -> Tensor:
    """One number that depends on every value and on their order."""
    running = integers.flatten().cumsum(0)
    return running.mul_(running).sum()


def unlike_numbers(tp: Collectives, own: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """The fault if the ranks' `own`, an integer, is not the same. And their largest `count`.

    That sizes the rows on every rank, so collectives match even in a step that is going to be refused.
    """
    least, most = tp.stack(torch.stack([own, count])).aminmax(dim=0)
    return (least[0] != most[0]) * ErrorKind.UNLIKE_BATCHES.code, most[1]


def unlike_rows(
    tp: Collectives, x: Tensor, number: Tensor | int, count: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for `number` and, within rounding, for a sample of x."""
    own, flat = x.new_zeros(2 + SAMPLES, dtype=torch.float64), x.detach().flatten()
    sample = flat[:: len(flat) // SAMPLES | 1][:SAMPLES]  # An odd stride visits many columns.
    own[1], own[2 : 2 + len(sample)] = count, sample
    own[0].fill_(number % 2**52)
    least, most = (everyone := tp.stack(own)).aminmax(dim=0)
    spread = most - least
    unlike = spread[:2].sum() + (spread[2:].max() > DRIFT * everyone[:, 2:].abs().max()) > 0
    return unlike * ErrorKind.UNLIKE_BATCHES.code, most[1]


class Consistency(NamedTuple):
    fault: Tensor  # the replicas' worst
    total: Tensor  # of their counts
    graphs: Tensor  # whether any of them replays its calls


def check_consistency(
    dp: Collectives, activity: Activity, fault: Tensor, count: Tensor, graphs: bool = False
) -> Consistency:
    try:
        everyone = dp.stack(
            torch.stack([fault.new_full((), activity), fault, count, fault.new_full((), graphs)])
        )
    except RuntimeError as error:
        if not lost_a_peer(error):
            raise
        raise dist.DistError(
            f"a dp replica did not join {activity!s}: it has ended, failed or is elsewhere; {SAME_CALLS}. {error}"
        ) from None
    least, most = everyone.aminmax(dim=0)
    out_of_step = torch.add(most[0], least[0], alpha=len(Activity)).add_(ErrorKind.OUT_OF_STEP.code)
    return Consistency(
        most[1].where(least[0] == most[0], out_of_step), everyone[:, 2].sum(), most[3]
    )


def require_replicas(dp: Collectives, device: torch.device, activity: Activity) -> None:
    """Waits for the answer, so it is for calls outside a step."""
    announce_collective()
    if dp.size > 1:
        nothing = torch.zeros((), dtype=torch.int64, device=device)
        refuse(int(check_consistency(dp, activity, nothing, nothing).fault), MESSAGES)


def share_write_failure(
    tp: Collectives, dp: Collectives, device: torch.device, folder: object, failure: OSError | None
) -> None:
    """Waits for the first rank, which alone wrote the folder, and raises on every rank if it could not."""
    cause = (
        b""
        if failure is None
        else (str(failure) or type(failure).__name__).encode(errors="replace")
    )
    length = int(dp.broadcast(tp.broadcast(torch.tensor(len(cause), device=device))))
    if length:
        text = torch.tensor(list(cause.ljust(length)[:length]), dtype=torch.uint8, device=device)
        cause = bytes(dp.broadcast(tp.broadcast(text)).tolist())
        raise failure or OSError(
            f"the first rank could not write {folder}: {cause.decode(errors='replace')}"
        )
