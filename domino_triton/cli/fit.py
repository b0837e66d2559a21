"""`domino-triton fit`: lists the layouts that fit some cards, and the command for the best."""

import gc
import json
import shlex
from dataclasses import replace
from itertools import islice

from ..messages import one_line
from ..run.dry_run import trained_tokens_if_known
from ..run.estimate import Estimator
from ..run.fitting import needs_in_words, why_not
from ..run.job import lay_out
from ..run.layout import Layout, types_in_words
from ..run.machine import CARDS_A_HOST, GIB, Machine, described_machine, machine_for
from ..run.search import Search, Split, splits_of
from ..run.settings import FIELDS, Settings, flag_of
from ..run.sources import RunSources
from ..run.step_time import in_words
from ..scheduler.links import find_link

# Settings that the printed command leaves out: a secret, and those that only describe a machine.
NOT_PRINTED = ("token", "card_memory", "host_memory", "dry_run")
CHOICES = ("tp", "dp", "micro_batch", "recompute", "offload", "shard_weights")


def show_layouts(
    settings: Settings,
    cards: int | None,
    link: str | None,
    tflops: float | None,
    show: int,
) -> int:
    """Returns the exit status, which is 1 if nothing fits."""
    gc.freeze()  # The search makes many objects, and each collection would go through all of torch.
    settings = replace(settings, dry_run=True, device=None)
    machine = _machine(settings, cards, link, tflops)
    splits = _splits(settings, machine)
    tp, dp = splits[0]
    sources = RunSources(replace(settings, tp=tp, dp=dp))
    given = lay_out(sources, machine)
    search = Search(
        settings=settings,
        given=given,
        machine=machine,
        splits=splits,
        estimator=Estimator(sources.config, settings.adapter, trained_tokens_if_known(sources)),
    )
    search.estimator.lasting(given)  # It refuses what no layout could run.

    types = types_in_words(given.dtype, given.precision, given.quantize)
    host = f"{machine.host_bytes / GIB:.0f} GiB"
    trained = f"LoRA of rank {settings.lora}" if settings.lora else "all weights"
    print(f"{one_line(settings.model)}: {trained}, {types}, {given.batch_in_words(settings.batch)}")
    print(f"on {machine.cards} card(s) of {machine.card_in_words}, with {host} on a host\n")
    layouts = list(islice(search.fitting(), show))
    if layouts:
        print(*_table(search, layouts), sep="\n")
        print(f"\nThe times are a model's, and were not measured. It takes {in_words(machine)}.")
        best = layouts[0]
    else:
        best = search.smallest()
        if not search.might_run(best):
            print(*why_not(search, best), sep="\n")
            return 1
        print(f"may not fit, even with {best.as_flags()}, {needs_in_words(search, best)}")

    if machine.cards > machine.cards_a_host:
        print(f"Start this with torchrun or srun, on hosts of {machine.cards_a_host} cards.")
    print(f"\n{one_line(_command(settings, best))}")
    return 0


def _machine(
    settings: Settings,
    cards: int | None,
    link: str | None,
    tflops: float | None,
) -> Machine:
    """With --card-memory it is another machine, and otherwise this one."""
    here = machine_for(replace(settings, tp=None, dp=None, card_memory=None))
    if cards is None and settings.tp and settings.dp:
        cards = settings.tp * settings.dp
    cards = cards or (here.cards if here else 1)
    if settings.card_memory:
        machine = described_machine(cards, settings.card_memory, settings.host_memory)
    elif here is None:
        raise ValueError(
            "this machine has no GPU; describe the cards, as in --cards 4 --card-memory 24"
        )
    elif cards > here.cards:
        machine = replace(here, cards=cards, cards_a_host=max(here.cards_a_host, CARDS_A_HOST))
    else:
        machine = replace(here, cards=cards)
    if link:
        find_link(link)
    return replace(machine, link=link or machine.link, tflops=tflops)


def _splits(settings: Settings, machine: Machine) -> list[Split]:
    cards = machine.cards
    if not (settings.tp or settings.dp):
        splits = splits_of(cards, machine.cards_a_host)
        with_sums = [(tp, dp) for tp, dp in splits if tp > 1]
        return with_sums if settings.partial_sums == "fp8" and with_sums else splits
    tp = settings.tp or max(cards // (settings.dp or 1), 1)
    dp = settings.dp or max(cards // tp, 1)
    if tp * dp != cards:
        raise ValueError(
            f"tp={tp} times dp={dp} is not the {cards} card(s); give --cards {tp * dp}"
        )
    return [(tp, dp)]


def _table(search: Search, layouts: list[Layout]) -> list[str]:
    rows = [_row(search, layout) for layout in layouts]
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in cells]


def _row(search: Search, layout: Layout) -> dict[str, str]:
    need = search.need(layout)
    return {
        "tp": str(layout.tp),
        "dp": str(layout.dp),
        "micro-batch": str(layout.micro_batch),
        "recompute": layout.recompute,
        "offload": layout.offload,
        "shard weights": "yes" if layout.shard_weights else "no",
        "card GiB": f"{need.card / GIB:.1f}",
        "host GiB": f"{search.host_bytes(layout, need) / GIB:.1f}",
        "s a step": f"{search.seconds(layout):,.2f}",
    }


def _command(settings: Settings, layout: Layout) -> str:
    """Spells the settings that are not their defaults, and then the layout."""
    words = ["domino-triton", "train"]
    for name, field in FIELDS.items():
        value = getattr(settings, name)
        flag = flag_of(name)
        if name in NOT_PRINTED + CHOICES or value == field.default:
            continue
        if isinstance(value, bool):
            words.append(flag if value else flag_of(f"no_{name}"))
        elif isinstance(value, dict):
            for key, each in value.items():
                words += [flag, f"{key}={json.dumps(each)}"]
        elif isinstance(value, tuple):
            words += [flag, *map(str, value)]
        else:
            words += [flag, str(value)]
    return f"{shlex.join(words)} {layout.as_flags()}"
