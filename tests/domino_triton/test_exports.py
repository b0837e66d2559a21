"""An export or an adapter carries the files that belong to the model, and is checked when it is read back."""

import json
import os

import transformers

import domino_triton as dt
from domino_triton.models.hub import read_companions
from tests.adapters import lora
from tests.ranks import mesh, on_ranks
from tests.records import BYTES
from tests.reference import reference_model

TEMPLATES = {"default": "plain {{ messages[0].content }}", "tool_use": "tools {{ messages[0].content }}"}
CODE = {
    "modeling_own.py": "from transformers import LlamaForCausalLM\nfrom .marks import MARK\n\n"
    "class Own(LlamaForCausalLM):\n    mark = MARK\n",
    "marks.py": "MARK = 7\n",
}


def tokenizer_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def save_base(folder, templates=None, **changes):
    reference_model("llama", **{"vocab_size": 257, "num_hidden_layers": 1} | changes).save_pretrained(folder)
    for name, data in BYTES.items():
        (folder / name).write_bytes(data)
    if templates:
        tokenizer = tokenizer_in(folder)
        tokenizer.chat_template = templates
        tokenizer.save_pretrained(folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@on_ranks(1)
def test_named_templates_and_remote_code_travel_with_the_model(tmp_path):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / "modules")
    base = save_base(tmp_path / "base", TEMPLATES)
    edit(base / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    for name, source in (CODE | {"train.py": "print('mine')"}).items():
        (base / name).write_text(source)
    model = dt.from_pretrained(base, mesh())
    model.save_pretrained(tmp_path / "export")
    for _ in range(2):
        save = dt.save_checkpoint(tmp_path / "saves", model, keep=1).result()
    dt.load_checkpoint(save, model)
    assert os.listdir(tmp_path / "saves") == ["save-000002"]
    model.add_adapter(lora())
    model.save_pretrained(tmp_path / "adapter")

    for folder in tmp_path / "export", tmp_path / "adapter":
        assert tokenizer_in(folder).chat_template == TEMPLATES
        assert not (folder / "train.py").exists()
    for folder in [tmp_path / "export"]:
        assert read_companions(folder) == read_companions(base)
        assert transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).mark == 7
