"""Lets a benchmark run to its end on a card with no values and no clock.

With SOFTCARD_REHEARSAL set, it is installed in each process that imports bench/harness.py.
"""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch._C._dynamo import eval_frame

from domino_triton.generation.sampler import Sampler
from domino_triton.kernels import routing
from tests.softcard import aten, cublas, settings, triton_launcher
from tests.softcard.host_views import view_of

# Longer than any window of a benchmark or the tuner, so that each times a single call.
MS_BETWEEN_EVENTS = 1000.0
SMALL_ON_INDICES = 320 << 20  # transformers fills a mask of 129 MiB for 128 experts.
ANY_TOKEN = 3  # The benchmarks pad with 0, and stop at 1 and 2.
# An adapter's factors are small, but not their product. Junk is refused as probabilities.
NEVER_DONE = {*cublas.PRODUCTS, "multinomial"}
_launch = aten.Operator.launch
_results_of_stand_ins = aten.Operator.results_of_stand_ins
_choose = Sampler.choose
_known_results = {}


def _described(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return value


def _remembered_results(operator, computation, size):
    """A model's layers are alike, and the meta device takes most of a launch's time."""
    key = (operator, repr(aten._mapped(_described, [computation.args, computation.kwargs])))
    if key not in _known_results:
        results = _results_of_stand_ins(operator, computation, size)
        _known_results[key] = aten._mapped(partial(aten._empty_like_on, aten.META), results)
    return _known_results[key]


def _rehearsed_launch(operator, args, kwargs):
    """A peer's router loads its experts evenly, and its sampler never stops early."""
    with patch.object(settings, "SMALL", 0) if operator.name in NEVER_DONE else nullcontext():
        results = _launch(operator, args, kwargs)
    if operator.name == "topk":
        chosen = view_of(results[1])
        in_turn = torch.arange(chosen.numel(), device=aten.CPU) % args[0].shape[-1]
        chosen.copy_(in_turn.view(chosen.shape))
    elif operator.name == "multinomial":
        results.fill_(ANY_TOKEN)
    return results


def _choose_a_real_token(*arguments):
    tokens, logprobs = _choose(*arguments)
    return torch.arange(ANY_TOKEN, ANY_TOKEN + len(tokens), out=tokens), logprobs.zero_()


def choose_real_tokens():
    """Has our sampler give each row a token of its own, so that completions share nothing."""
    Sampler.choose = _choose_a_real_token


def _hide_from_the_compiler(function):
    """After a break in its graph, torch.compile would trace the card's own Python."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def install():
    for function in aten._launch, aten._copy, triton_launcher.CudaLauncher.__call__:
        _hide_from_the_compiler(function)
    torch.cuda.Event.elapsed_time = lambda start, end: MS_BETWEEN_EVENTS
    settings.SMALL_ON_INDICES = SMALL_ON_INDICES
    aten.Operator.launch = _rehearsed_launch
    aten.Operator.results_of_stand_ins = _remembered_results
    choose_real_tokens()
    routing.compiling_only = lambda: True  # Our router then names expert 0, and not junk.
