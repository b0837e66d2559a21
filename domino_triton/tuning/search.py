"""The order in which plans are tried."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product

from ..kernels.cards import Card
from ..planning.overlap import BLOCKING, Overlap
from .suites import COLLECTIVE_SMS

# The noise. An overlapped plan must beat the blocking one by more, and so must an all-reduce boundary beat the sharded
# one, which keeps a fifth less in memory.
MARGIN = 1.01


class Search:
    """Greedy, an option at a time. Regathering saves memory only behind a sharded boundary, hence `sharded_only`."""

    def __init__(self, card: Card, ctas: Iterable[int], sharded_only: bool) -> None:
        self.budgets = [
            card.sms - held for held in COLLECTIVE_SMS[card.like] if card.sms > 2 * held
        ]
        self.ctas = {ctas: card.sms - ctas for ctas in ctas if card.sms > 2 * ctas}
        self.forms = (True,) if sharded_only else (True, False)
        self.blocking = replace(BLOCKING, sharded=sharded_only)

    def space(self) -> list[Overlap]:
        """Every plan that `run` can return."""
        budgets = [None, *dict.fromkeys([*self.budgets, *self.ctas.values()])]
        options = product(
            (1, 2, 4),
            (1, 2),
            self.forms,
            (True, False),
            budgets,
            (None, *self.ctas),
            ("tuned", "triton", "vendor"),
        )
        plans = [Overlap(*each) for each in options if not (each[4] and each[6] == "vendor")]
        return plans + [
            replace(plan, staggered=True) for plan in plans if plan.streams and plan.chunks > 1
        ]

    def run(self, measure: Callable[[Overlap], float]) -> tuple[Overlap, dict[Overlap, float]]:
        times: dict[Overlap, float] = {}

        def cost(plan: Overlap) -> float:
            return times[plan] * (1 if plan.sharded else MARGIN)

        def best_of(*plans: Overlap) -> Overlap:
            times.update(
                {plan: measure(plan) for plan in dict.fromkeys(plans) if plan not in times}
            )
            return min(plans, key=cost)

        best_of(self.blocking)
        # The sharded boundary holds SMs for longer, so it may win only with a budget.
        starts = [Overlap(sharded=form) for form in self.forms]
        best = best_of(*starts, *(Overlap(sms=sms, kernels="triton") for sms in self.budgets[:1]))
        budgeted = [
            replace(best, sms=sms, kernels=kind)
            for sms in self.budgets
            for kind in ("tuned", "triton")
        ]
        best = best_of(best, *budgeted, replace(best, sms=None, kernels="vendor"))
        best = best_of(
            best,
            *(replace(best, ctas=ctas, sms=best.sms and sms) for ctas, sms in self.ctas.items()),
        )
        best = best_of(
            best, replace(best, streams=False), replace(best, chunks=4), replace(best, columns=2)
        )
        best = best_of(best, replace(best, streams=True, staggered=True))
        if (
            times[best] * 1.1 > times[self.blocking]
        ):  # Chunks gain little here, so try hiding without them.
            best_of(replace(self.blocking, sharded=True), replace(self.blocking, columns=2))
        best_of(replace(self.blocking, kernels="vendor"))

        # Clocks drift, so the closest few run again beside the blocking plan.
        for plan in dict.fromkeys([self.blocking, *sorted(times, key=cost)[:3]]):
            times[plan] = (times[plan] + measure(plan)) / 2
        best = min(times, key=cost)
        return best if times[best] * MARGIN < times[self.blocking] else self.blocking, times
