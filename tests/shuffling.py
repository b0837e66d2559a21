"""Lanes that run a schedule in a random order which its waits allow, so that a missing wait between any two shows."""

import random
from collections import defaultdict, deque

import torch

from domino_triton.scheduler.lanes import Lanes


class Shuffled(Lanes):
    """One thread plays every lane. Each run draws a pace for each lane, so that some lag as far as they may.

    dp peers must share a seed, since a collective blocks the thread.
    """

    def __init__(self, seed):
        super().__init__(torch.device("cpu"))
        self.random = random.Random(seed)

    def order(self, schedule):
        queues, done = defaultdict(deque), set()
        for number, step in enumerate(schedule.steps):
            queues[step.op.lane].append(number)
        pace = {lane: 1000 ** self.random.random() for lane in queues}
        while free := [
            lane
            for lane, left in queues.items()
            if left and done >= {*schedule.steps[left[0]].waits}
        ]:
            (lane,) = self.random.choices(free, [pace[lane] for lane in free])
            done.add(number := queues[lane].popleft())
            yield schedule.steps[number]
        assert len(done) == len(schedule.steps)

    def run(self, schedule, buffers):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for step in self.order(schedule):
                step.perform(buffers)
        for name in buffers.keys() - schedule.keep:
            del buffers[name]
