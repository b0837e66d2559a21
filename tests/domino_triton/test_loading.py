"""`from_pretrained` reads files and keywords as transformers does, and refuses absurd configs."""

import json
import shutil
import time
import tracemalloc
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

import domino_triton as dt
from domino_triton.models import loading, weight_files
from domino_triton.models.configs import LIMITS, config_from_settings, load_config
from domino_triton.models.files.hub import WEIGHTS
from domino_triton.models.meta_model import meta_model
from tests.adapters import lora
from tests.compare import assert_close
from tests.domino_triton.test_exports import (
    TEMPLATES,
    edit,
    in_transformers,
    on_first_rank,
    save_base,
)
from tests.kills import visible
from tests.ranks import mesh, on_ranks
from tests.records import write
from tests.reference import (
    FAMILIES,
    assert_parity,
    config_of,
    padded_batch,
    reference_model,
    tokens,
)


def save_with_head(folder, change):
    save_base(folder, tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-2:] += change
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.slow
@on_ranks(2)
def test_a_stored_head_that_differs_in_its_last_rows_is_not_tied(tmp_path):
    link = mesh()
    weight_files.COMPARED_VALUES = 72 * 80  # Four blocks, of which the second rank has the last.
    for change in 0, 1:
        folder = tmp_path / str(change)
        on_first_rank(save_with_head, folder, change)
        model = dt.from_pretrained(folder, link)
        assert bool(model.tied_names) == (change == 0)
        model.save_pretrained(tmp_path / "out")
        for each in folder, tmp_path / "out":
            assert_parity(model, in_transformers(each), padded_batch())
        torch.distributed.barrier()
    with pytest.raises(ValueError, match="tie_word_embeddings=False"):
        loading.load_weights(dt.from_pretrained(tmp_path / "0", link), folder)
    config = load_config(folder)
    loading.plain_weights(str(folder), config)
    assert config.tie_word_embeddings is False


def serve(repository, cache):
    """Stands in for the hub, with one repository."""

    def snapshot_download(name, allow_patterns, **options):
        files = visible(repository)
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            write(cache / file, files[file])
        return cache

    huggingface_hub.snapshot_download = snapshot_download


@on_ranks(1)
def test_the_hub_gives_the_shards_that_an_index_names_and_no_other_weights(tmp_path):
    repository = save_base(tmp_path / "repository", TEMPLATES)
    want = in_transformers(repository)(tokens(1, 9)).logits
    tensors = load_file(repository / "model.safetensors")
    (repository / "model.safetensors").rename(repository / "consolidated.safetensors")
    files = [
        "model.safetensors-00001-of-00003.safetensors",
        "part[2].safetensors",
        "model-00003-of-00003.safetensors",
    ]
    homes = {name: files[number % 3] for number, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in homes if homes[name] == file}, repository / file)
    write(repository / WEIGHTS[1], json.dumps({"weight_map": homes}))
    serve(repository, tmp_path / "cache")
    model = dt.from_pretrained("someone/model", mesh())
    assert_close(model(tokens(1, 9)).logits, want)
    assert visible(repository).keys() - visible(tmp_path / "cache").keys() == {
        "consolidated.safetensors"
    }
    shutil.rmtree(tmp_path / "cache")
    assert len(weight_files.weight_files(loading.plain_weights("someone/model", model.config))) == 3

    model.add_adapter(lora(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", repository, dirs_exist_ok=True)
    assert_close(
        dt.from_pretrained("someone/model", mesh())(tokens(1, 9)).logits, model(tokens(1, 9)).logits
    )
    with pytest.raises(ValueError, match="holds an adapter for 'someone/model'"):
        dt.from_pretrained("someone/copy", mesh())
    with pytest.raises(ValueError, match="holds an adapter beside its model"):
        loading.plain_weights("someone/model", model.config)

    model.merge_and_unload().save_pretrained(repository)
    assert [path.name for path in repository.glob("*.safetensors*")] == [WEIGHTS[0]]
    (repository / WEIGHTS[0]).rename(tmp_path / "outside.safetensors")
    write(
        repository / WEIGHTS[1],
        json.dumps({"weight_map": dict.fromkeys(tensors, "../outside.safetensors")}),
    )
    with pytest.raises(ValueError, match="no file inside the model's folder"):
        dt.from_pretrained(repository, mesh())


@on_ranks(1)
def test_transformers_keywords(tmp_path):
    link = mesh()
    cached = tmp_path / "models--someone--model"
    folder = cached / "snapshots" / ("a" * 40) / "inner"
    write(cached / "refs/main", "a" * 40)
    reference_model("llama", num_hidden_layers=1).half().save_pretrained(folder)
    for options in [
        {"torch_dtype": torch.bfloat16},
        {"dtype": "bfloat16", "attn_implementation": "sdpa", "trust_remote_code": False},
        {"dtype": "auto", "trust_remote_code": True, "use_safetensors": True, "device_map": None},
        {"torch_dtype": "auto", "low_cpu_mem_usage": True, "attn_implementation": "eager"},
    ]:
        assert (
            dt.from_pretrained(folder, link, **options).dtype
            == in_transformers(folder, **options).dtype
        )
    edit(folder / "config.json", dtype=None)
    options = {
        "dtype": "auto",
        "cache_dir": tmp_path,
        "local_files_only": True,
        "subfolder": "inner",
    }
    assert dt.from_pretrained("someone/model", link, **options).dtype == torch.float16
    assert (
        dt.from_config("tiny", link, torch_dtype="bfloat16", attn_implementation="sdpa").dtype
        == torch.bfloat16
    )

    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    for options, message in [
        ({"dtype": torch.float32, "torch_dtype": "bfloat16"}, "contradicts torch_dtype"),
        ({"dtype": "bf16"}, "dtype='bf16' is not a torch.dtype"),
        ({"attn_implementation": "own"}, "attn_implementation='own'"),
        ({"device_map": "auto"}, "device_map='auto'"),
        ({"use_safetensors": False}, "never loaded"),
        ({"trust_remote_code": True}, "never run here"),
    ]:
        with pytest.raises(ValueError, match=message):
            dt.from_pretrained(folder, link, **options)


@pytest.mark.parametrize("family", ["llama", pytest.param("all", marks=pytest.mark.slow)])
def test_no_number_in_a_config_takes_long_or_much_memory(family):
    for name in FAMILIES if family == "all" else [family]:
        settings = config_of(name).to_dict()
        meta_model(config_from_settings(settings), 1)
        settings.pop("layer_types", None)  # Then transformers makes the list.
        counts = [key for key, value in settings.items() if type(value) is int or key in LIMITS]
        tracemalloc.start()
        for key in *counts, "num_labels":
            began = time.process_time()
            try:
                meta_model(config_from_settings(settings | {key: 10**10}), 1)
                assert key not in LIMITS
            except ValueError as error:
                assert key not in LIMITS or f"{key}=10000000000 is more than the limit of" in str(
                    error
                )
            assert time.process_time() - began < 2 and tracemalloc.get_traced_memory()[1] < 2**25, (
                name,
                key,
            )
        tracemalloc.stop()


@on_ranks(1)
def test_sizes_that_are_absurd_only_together_or_as_overrides_are_refused():
    with pytest.raises(
        ValueError, match="num_hidden_layers=10000000 is more than the limit of 1,024"
    ):
        dt.from_config("tiny", mesh(), num_hidden_layers=10**7)
    psutil.virtual_memory = psutil.swap_memory = lambda: SimpleNamespace(total=2**29)
    with pytest.raises(MemoryError, match="this rank's weights need 5 GiB, and the machine has 1;"):
        dt.from_config("llama3.2-1b", mesh())


@on_ranks(1)
def test_a_classifier_loads_as_in_transformers(tmp_path):
    link = mesh()
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    ids = tokens(2, 9).clamp(min=6)
    ids[0, 5:] = 5
    config = config_of("llama", problem_type="multi_label_classification")
    stored = transformers.AutoModelForSequenceClassification.from_config(config)
    folder = tmp_path / "classifier"
    stored.save_pretrained(folder)

    # As transformers 4 wrote a config, and with the base's prefix left out of the names.
    settings = json.loads((folder / "config.json").read_text())
    rope = settings.pop("rope_parameters")
    settings |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "_num_labels": 2}
    settings["torch_dtype"] = settings.pop("dtype")
    (folder / "config.json").write_text(json.dumps(settings))
    tensors = load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    names = {0: "no", 1: "yes"}
    for keywords in [
        {},
        {"num_labels": 2},
        {"num_labels": 2, "id2label": names, "label2id": {"no": 0, "yes": 1}},
        {"id2label": names},
        {"problem_type": "regression", "pad_token_id": 5},
    ]:
        model = dt.from_pretrained(folder, link, **keywords)
        theirs = load(folder, **keywords)
        for name in "id2label", "problem_type", "pad_token_id":
            assert getattr(model.config, name) == getattr(theirs.config, name), (keywords, name)
        assert_close(model(ids).logits, theirs(ids).logits, 1e-4)

    three = load_config(folder, num_labels=3, id2label=names | {2: "maybe"})
    assert three.problem_type is None
    assert three.label2id == {"no": 0, "yes": 1, "maybe": 2}
    with pytest.raises(ValueError, match="num_labels=3 contradicts id2label"):
        dt.from_pretrained(folder, link, num_labels=3, id2label=names)

    base = save_base(tmp_path / "base")
    with pytest.raises(ValueError, match="is of a SequenceClassifier"):
        loading.load_weights(dt.from_pretrained(base, link), folder)
    model = dt.from_pretrained(base, link, num_labels=3, pad_token_id=5)
    model.add_adapter(lora(task_type="SEQ_CLS", init_lora_weights=False))
    model.save_pretrained(base)
    for each in (
        dt.from_pretrained(base, link, num_labels=3, pad_token_id=5),
        load(base, num_labels=3, pad_token_id=5),
    ):
        assert_close(each(ids).logits, model(ids).logits, 1e-4)
    with pytest.raises(ValueError, match="load a model with num_labels"):
        dt.from_pretrained(base, link)
