"""Lanes that run a schedule in a random order which its waits allow, to show a missing wait."""

import random
from collections import defaultdict, deque

import torch

from domino_triton.scheduler.lanes import Lanes


class Shuffled(Lanes):
    """Lanes that are all played by one thread.

    Each run draws a pace for each lane, so that some lag as far as they may. dp peers must share a
    seed, since a collective blocks the thread.
    """

    def __init__(self, seed):
        super().__init__(torch.device("cpu"))
        self.random = random.Random(seed)

    def order(self, schedule):
        steps = schedule.steps
        queues = defaultdict(deque)
        for number, step in enumerate(steps):
            queues[step.op.lane].append(number)
        pace = {lane: 1000 ** self.random.random() for lane in queues}
        done = set()
        while len(done) < len(steps):
            free = [
                lane for lane, left in queues.items() if left and done >= {*steps[left[0]].waits}
            ]
            assert free, "every lane waits for another"
            (lane,) = self.random.choices(free, [pace[lane] for lane in free])
            number = queues[lane].popleft()
            done.add(number)
            yield steps[number]

    def run(self, schedule, buffers):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for step in self.order(schedule):
                step.perform(buffers)
        for name in buffers.keys() - schedule.keep:
            del buffers[name]
