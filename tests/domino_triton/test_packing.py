"""Documents into samples."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from domino_triton.data.packing import PackedSamples, PackingStats, best_fit, count_trained_tokens
from tests.records import as_bytes, corpus_in, lines, write


def corpus_of(folder, *records):
    return corpus_in(write(folder / "a.jsonl", lines(*records)))


def documents_by_sample(samples, epoch=0):
    """Each sample of an epoch, as the stretches that its positions keep apart."""
    numbers = range(epoch * samples.per_epoch, (epoch + 1) * samples.per_epoch)
    for ids, positions, _ in samples.batch(numbers, len(numbers)).transpose(1, 0, 2):
        yield [tuple(part) for part in np.split(ids, np.flatnonzero(positions == 0)) if part.any()]


def test_only_the_completion_carries_a_loss(tmp_path):
    corpus = corpus_in(write(tmp_path / "a.jsonl", '{"prompt": "\xe9b", "completion": "cd"}'))
    ids, positions, labels = PackedSamples(corpus, 8, None).batch([0], 1)[:, 0].tolist()
    assert (ids[:6], positions) == (as_bytes("\xe9bcd")[0], [0, 1, 2, 3, 4, 5, 0, 0])
    assert labels == [-100, -100, -100, 99, 100, 256, -100, -100]


def test_an_epoch_shows_every_token_once_and_documents_stay_apart(tmp_path):
    texts = [chr(65 + n) * (1 + 7 * n % 23) for n in range(20)]
    corpus = corpus_in(write(tmp_path / "a.json", json.dumps([{"text": t} for t in texts])))
    count = PackedSamples(corpus, 16, 0).per_epoch
    epochs = [
        PackedSamples(corpus, 16, seed).batch(range(at, at + count), count)
        for seed, at in ((0, 0), (0, count), (1, 0), (0, 0))
    ]
    for ids, positions, labels in epochs:
        assert sorted(ids[ids > 0]) == sorted(
            token for document in as_bytes(*texts) for token in document
        )
        begins = np.pad(np.isin(ids, (0, 256))[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        assert ((positions == 0) == begins).all() and (labels == np.where(begins, -100, ids)).all()
    assert [np.array_equal(epochs[0], other) for other in epochs[1:]] == [False, False, True]


@given(st.lists(st.integers(1, 30), max_size=40))
def test_best_fit_against_the_plain_way(sizes):
    sizes = sorted(sizes, reverse=True)
    rooms = []
    for size in sizes:
        if not any(room >= size for room in rooms):
            rooms.append(30)
        rooms[rooms.index(min(room for room in rooms if room >= size))] -= size
    homes = best_fit(np.array(sizes, int), 30)
    assert sorted(30 - np.bincount(homes, sizes)) == sorted(rooms)


def test_examples_stay_whole_and_fill_the_samples(tmp_path):
    draw = random.Random(0)
    examples = [(1 + n % 250, 1 + n // 250, *[7] * (draw.randint(40, 900) - 2)) for n in range(400)]
    corpus = corpus_of(
        tmp_path, *({"input_ids": ids, "labels": [-100] * 9 + list(ids[9:])} for ids in examples)
    )
    epochs = [
        list(documents_by_sample(PackedSamples(corpus, 2048, 0), epoch)) for epoch in range(2)
    ]
    for rows in epochs:
        assert Counter(part for row in rows for part in row) == Counter(examples)
        assert sum(map(len, examples)) >= 0.97 * 2048 * len(rows)
    assert sorted(epochs[0]) != sorted(epochs[1])


def test_plain_text_runs_across_samples_beside_whole_examples(tmp_path):
    pairs = [{"prompt": f"{n} squared:", "completion": str(n * n)} for n in range(9)]
    parts = [
        part
        for row in documents_by_sample(
            PackedSamples(corpus_of(tmp_path, {"text": "x" * 99}, *pairs), 32, 1)
        )
        for part in row
    ]
    whole = [
        tuple(ids) for ids in as_bytes(*(pair["prompt"] + pair["completion"] for pair in pairs))
    ]
    assert sorted(parts) == sorted([*whole, *[(120,) * 32] * 3, (120, 120, 120, 256)])


def test_what_is_too_long_is_counted(tmp_path):
    pairs = [("ab", "cd"), ("abcdef", "ghijkl"), ("abcdefgh", "i"), ("abcdefghijklmnop", "q")]
    idle = {"input_ids": [1, 2], "labels": [1, -100]}
    corpus = corpus_of(
        tmp_path, idle, *({"prompt": prompt, "completion": rest} for prompt, rest in pairs)
    )
    samples = PackedSamples(corpus, 8, None)
    stats = PackingStats.of(samples)
    assert stats == PackingStats(
        length=8,
        samples=2,
        tokens=13,
        examples=5,
        longest=18,
        cut=1,
        prompt_too_long=2,
        without_loss=1,
    )
    assert count_trained_tokens(samples) == (samples.batch(range(2), 2)[2] != -100).sum() == 5
    with (
        pytest.warns(match="3 of the 5 .* --seq 8: 1 cut .* 2 left out.* --seq 18"),
        pytest.warns(match="left out 1"),
    ):
        stats.check("--data")
    with pytest.raises(
        ValueError, match=r"nothing is left to train on: 4 of the 5 .* longer than --seq 2"
    ):
        PackingStats.of(PackedSamples(corpus, 2, None)).check("--data")
