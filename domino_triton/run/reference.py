"""DPO's reference in a run that trains all weights: the model's log-probabilities at the start.

They are worked out before the first step, for the pairs that the run will meet, and go into every
checkpoint. So no second model takes memory. A resumed run that meets further pairs loads the
first weights again, and refuses any others. An adapter needs none of this, since its base is there.
"""

import base64
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..data.pairs import PairSamples
from ..data.tokens.corpus import Corpus

FORMAT_VERSION = 1
PROBES = 1024  # places at which a file of weights is read, to tell it from another
PROBE_BYTES = 256


@dataclass
class ReferenceScores:
    """Each side's log-probability under the model as it started.

    State:
        weights  The `checksum_of_weights` of that model.
        tables   By a corpus's fingerprint, [pairs, 2] in fp32. It is NaN where none is known yet.
    """

    weights: int
    tables: dict[int, np.ndarray]

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        if state["version"] > FORMAT_VERSION:
            raise ValueError(
                f"the run's reference has format version {state['version']}, "
                f"and this release reads {FORMAT_VERSION}; upgrade"
            )
        tables = {
            fingerprint: np.frombuffer(zlib.decompress(base64.b64decode(text)), "<f4")
            for fingerprint, text in state["tables"].items()
        }
        return cls(
            state["weights"], {key: each.reshape(-1, 2).copy() for key, each in tables.items()}
        )

    def state(self) -> dict[str, Any]:
        """Returns it as a checkpoint stores it."""
        tables = {
            fingerprint: base64.b64encode(zlib.compress(table.tobytes())).decode()
            for fingerprint, table in self.tables.items()
        }
        return {"version": FORMAT_VERSION, "weights": self.weights, "tables": tables}

    def table(self, corpus: Corpus) -> np.ndarray:
        if corpus.fingerprint not in self.tables:
            self.tables[corpus.fingerprint] = np.full((corpus.documents // 2, 2), np.nan, "<f4")
        return self.tables[corpus.fingerprint]

    def missing(self, samples: PairSamples, first: int, end: float) -> list[int]:
        """Returns the pairs of samples first..end that have no score, in their order there."""
        is_missing = np.isnan(self.table(samples.corpus)).any(1)
        end = min(end, first + 2 * samples.per_epoch)  # By then every pair has come.
        pairs: Iterable[int] = dict.fromkeys(map(samples.pair_at, range(first, int(end))))
        return [pair for pair in pairs if is_missing[pair]]


def checksum_of_weights(folder: Path | None) -> int:
    """Sums evenly spaced bytes of a model's files. A preset has none, and follows from the seed."""
    total = 0
    for path in sorted(folder.glob("*.safetensors")) if folder else ():
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for probe in range(PROBES):
                file.seek(probe * size // PROBES)
                total = zlib.crc32(file.read(PROBE_BYTES), total)
    return total
