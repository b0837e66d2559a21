"""One small training job, which the tests of the command repeat in other ways."""

import json

import pytest

from domino_triton.data.tokenizer import byte_tokenizer_files
from tests.jobs import STEPS
from tests.ranks import run_forked
from tests.reference import reference_model


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Flags for a small GPT-2 with dropout. Its held-out file makes five samples."""
    folder = tmp_path_factory.mktemp("job")
    reference_model(
        "gpt2", vocab_size=257, n_layer=1, attn_pdrop=0.1, resid_pdrop=0.1
    ).save_pretrained(folder / "model")
    for name, data in byte_tokenizer_files().items():
        (folder / "model" / name).write_bytes(data)
    (folder / "a.jsonl").write_text(
        "".join(json.dumps({"text": f"{n} squared is {n * n}"}) + "\n" for n in range(60))
    )
    (folder / "held.txt").write_text("7 squared is 49, " * 4)
    (folder / "job.toml").write_text(
        f'model = "{folder}/model"\nseq = 16\nbatch = 5\nlr = 3e-3\nsteps = 99\nsave-every = 2\n'
        "samples = 0"
    )
    data = ["--data", folder / "a.jsonl", "--eval-data", folder / "held.txt"]
    return ["train", "--config", folder / "job.toml", *data, "--steps", STEPS]


@pytest.fixture(scope="session")
def plain(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    cache = str(out.parent / "cache")
    run_forked(
        "domino_triton",
        *job,
        "--device",
        "cpu",
        "--out",
        out,
        "--tensorboard",
        DOMINO_TRITON_CACHE=cache,
    )
    return out
