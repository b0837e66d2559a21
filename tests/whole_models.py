"""Small random models that also see images, and their folders as they are published."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.reference import EAGER, FAMILIES, tokens

IMAGE = 98
GEMMA4_IMAGE = 101  # Gemma 4 never embeds it, so no random token may be it.
_SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}
_GEMMA = {
    "vision_config": _SIGLIP,
    "mm_tokens_per_image": 4,
    "image_token_index": IMAGE,
    "eos_token_id": [1, 6],
}
_MISTRAL = {
    "vision_config": _SIGLIP | {"model_type": "pixtral", "head_dim": 8},
    "image_token_index": IMAGE,
    "spatial_merge_size": 1,
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "patch_size": 2,
    "temporal_patch_size": 1,
    "spatial_merge_size": 1,
    "num_position_embeddings": 4,
    "out_hidden_size": 32,
}
_QWEN = {"vision_config": _QWEN_TOWER, "image_token_id": IMAGE}
_QWEN_VL = _QWEN | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}}
_GEMMA4 = {
    "image_token_id": GEMMA4_IMAGE,
    "vision_config": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "patch_size": 2,
        "pooling_kernel_size": 2,
        "position_embedding_size": 4,
        "standardize": True,
    },
    "audio_config": {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "subsampling_conv_channels": [4, 4],
        "output_proj_dims": 8,
    },
}
_GEMMA4_UNIFIED = {
    "image_token_id": GEMMA4_IMAGE,
    "vision_config": {
        "patch_size": 4,
        "pooling_kernel_size": 1,
        "mm_embed_dim": 8,
        "mm_posemb_size": 4,
        "output_proj_dims": 8,
    },
    "audio_config": {"audio_embed_dim": 8},
}
# By the text model's type: the whole model's, and its settings.
WHOLE = {
    "gemma3_text": ("gemma3", _GEMMA),
    "gemma4_text": ("gemma4", _GEMMA4),
    "gemma4_unified_text": ("gemma4_unified", _GEMMA4_UNIFIED),
    "mistral": ("mistral3", _MISTRAL | {"tie_word_embeddings": False}),
    "ministral3": ("mistral3", _MISTRAL),
    "qwen3_5_text": ("qwen3_5", _QWEN | {"tie_word_embeddings": True}),
    "qwen3_5_moe_text": ("qwen3_5_moe", _QWEN),
    "qwen3_vl_text": ("qwen3_vl", _QWEN_VL),
    "qwen3_vl_moe_text": ("qwen3_vl_moe", _QWEN_VL),
}
PROCESSOR_FILES = {
    "preprocessor_config.json": b'{"image_mean":  [0.5, 0.5, 0.5]}',
    "processor_config.json": b'{"image_seq_length": 4}\r\n',
    "video_preprocessor_config.json": b'{"fps": 2}',
    "chat_template.json": b'{"chat_template": "{{ messages }}"}',
}


def whole_config(family="gemma3_text", **text):
    model_type, settings = WHOLE[family]
    text = {"model_type": family} | FAMILIES[family] | text
    if model_type.startswith("gemma4") and text.get("pad_token_id") is None:
        text["pad_token_id"] = 0  # It stands in for the image's tokens.
    settings = copy.deepcopy(settings | {"text_config": text})
    return transformers.AutoConfig.for_model(model_type, **settings)


def whole_model(family="gemma3_text", **text):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        config = whole_config(family, **text)
        model = transformers.AutoModelForImageTextToText.from_config(config, **EAGER)
        for name, parameter in model.named_parameters():
            gain = parameter.ndim == 1 and name.endswith("weight")
            torch.nn.init.normal_(parameter, float(gain), 0.15)
    return model.eval()


def image_batch(config):
    """One sequence with an image of four tokens in it."""
    ids = tokens(1, 12).clamp(4, 90)
    ids[0, 3:7] = IMAGE
    pixels = torch.linspace(-1, 1, 192).sin().view(1, 3, 8, 8)
    if config.model_type == "gemma3":
        inputs = {"pixel_values": pixels, "token_type_ids": (ids == IMAGE).long()}
    elif config.model_type.startswith("gemma4"):
        ids[0, 3:7] = GEMMA4_IMAGE
        side = torch.arange(4 if config.model_type == "gemma4" else 2)  # in patches
        inputs = {
            "pixel_values": pixels.view(1, len(side) ** 2, -1),
            "image_position_ids": torch.cartesian_prod(side, side)[None],
            "mm_token_type_ids": (ids == GEMMA4_IMAGE).int(),
        }
    elif config.model_type == "mistral3":
        inputs = {"pixel_values": pixels, "image_sizes": torch.tensor([[8, 8]])}
    else:
        inputs = {
            "pixel_values": pixels.view(-1, 12)[:4],
            "image_grid_thw": torch.tensor([[1, 2, 2]]),
            "mm_token_type_ids": (ids == IMAGE).int(),
        }
    return inputs | {"input_ids": ids, "use_cache": False}


def mtp_tensors():
    """Some of the names that Qwen's multi-token prediction has, with a matrix for each expert."""
    names = ["fc", "norm", *(f"layers.0.mlp.experts.{n}.gate_proj" for n in range(2))]
    values = torch.linspace(0, 9, 24).cos().bfloat16().view(4, 2, 3)
    return {f"mtp.{name}.weight": each.clone() for name, each in zip(names, values, strict=True)}


def publish(model, folder):
    """Writes the model with the names and the layout of its family's published checkpoints."""
    config = model.config
    tensors = {}
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if config.model_type in ("gemma3", "mistral3"):
            name = name.replace("lm_head", "language_model.lm_head")
            name = name.replace("model.language_model", "model.language_model.model")
            name = name.removeprefix("model.")
        if config.model_type == "gemma3":
            name = name.replace("vision_tower", "vision_tower.vision_model")
        if config.model_type == "gemma4_unified":
            name = re.sub(r"embed_vision\.(?=patch_|pos_)", "vision_embedder.", name)
            name = name.replace("multimodal_embedder.", "")
        if config.model_type == "qwen3_vl_moe" and ".experts." in name:
            tensor = tensor.mT
        tensors[name] = tensor.contiguous()
    if config.model_type.startswith(("qwen3_5", "qwen3_next")):
        tensors |= mtp_tensors()

    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, data in PROCESSOR_FILES.items():
        (folder / name).write_bytes(data)
    return tensors


def stored_tensors(folder):
    files = folder.glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())


def set_tying(folder, outer, inner):
    """None leaves the setting out."""
    config = stored_config(folder)
    for settings, value in (config, outer), (config["text_config"], inner):
        settings.pop("tie_word_embeddings", None)
        if value is not None:
            settings["tie_word_embeddings"] = value
    (folder / "config.json").write_text(json.dumps(config))


def loaded_whole(folder, kind=transformers.AutoModelForImageTextToText):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **EAGER)
    assert not any(report.values()), report
    return model


def assert_carried(folder, published):
    """The folder has the published names and shapes, and all but the text model bit for bit."""
    stored = stored_tensors(folder)
    assert {name: each.shape for name, each in stored.items()} == {
        name: each.shape for name, each in published.items()
    }
    carried = [name for name in published if re.search("vision|visual|audio|projector|mtp", name)]
    assert carried
    for name in carried:
        assert stored[name].dtype == published[name].dtype
        assert torch.equal(stored[name], published[name]), name
