"""Loads the models that one of TRL's trainers is given by name, and makes missing arguments."""

import os
from dataclasses import fields
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForSequenceClassification, set_seed

from ..cluster.start import init, latest_mesh
from ..models.configs import as_transformers_reads
from ..models.families import FAMILIES
from ..models.files.hub import CONFIG, fetch, read_json
from ..models.load_options import HUB
from ..models.loading import from_pretrained
from ..models.model import Model
from ..nn.options import EngineOptions
from ..sharding.ranks import Mesh, ranks_of
from .arguments import refuse
from .trl_kinds import REWARD

SCORE_HEAD: dict[str, Any] = {"num_labels": 1}


def _is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def load_named_models(given: dict[str, Any], trainer: str) -> None:
    """Replaces each name among the trainer's arguments by its model, and fills in `args`."""
    model: Any = given.get("model")
    if not (_is_name(model) or isinstance(model, Model)):
        return  # The trainer refuses it.
    mesh = model.ranks if isinstance(model, Model) else _mesh(given.get("args"))
    args = _arguments(given, trainer, mesh)
    rewards = given.get("reward_funcs")
    if rewards is not None:
        rewards = list(rewards) if isinstance(rewards, list) else [rewards]
    has_names = any(map(_is_name, [model, given.get("ref_model"), *(rewards or ())]))
    if args.model_init_kwargs and not has_names:
        why = "the model is loaded already; give those to dt.from_pretrained"
        refuse("model_init_kwargs", args.model_init_kwargs, why)

    options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    policy_options = options | _quantization(given, options)
    if _is_name(model):
        set_seed(args.seed)  # for a new score head
        head = SCORE_HEAD if trainer == REWARD else {}
        given["model"] = from_pretrained(model, mesh, **policy_options | head)
    if _is_name(given.get("ref_model")):
        reference_options = _for_others(policy_options)
        given["ref_model"] = from_pretrained(given["ref_model"], mesh, **reference_options)
    if rewards is not None:
        given["reward_funcs"] = [
            _reward_model(each, mesh, _for_others(options)) if _is_name(each) else each
            for each in rewards
        ]


def _mesh(args: Any) -> DeviceMesh:
    """Without `dt.init` each rank is a replica, so a script's batch sizes mean what they did."""
    mesh = latest_mesh()
    if mesh is None:
        mesh = init(tp=1, device="cpu" if args is not None and args.use_cpu else None)
    return mesh


def _arguments(given: dict[str, Any], trainer: str, mesh: Mesh) -> Any:
    import trl

    method = trainer.removesuffix("Trainer")
    kind = getattr(trl, f"{method}Config")
    if given.get("args") is None:
        model = given["model"]
        name = os.fspath(model if _is_name(model) else model.name_or_path)
        on_cpu = ranks_of(mesh).device.type == "cpu"
        folder = f"{os.path.basename(name.rstrip('/')) or 'model'}-{method}"
        given["args"] = kind(folder, use_cpu=on_cpu, bf16=not on_cpu)
    if not isinstance(given["args"], kind):
        raise TypeError(f"args is a {type(given['args']).__name__}; give a trl.{kind.__name__}")
    return given["args"]


def _quantization(given: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Takes the trainer's own `quantization_config`, as a keyword of `from_pretrained`."""
    config = given.pop("quantization_config", None)
    if config is None:
        return {}
    if not _is_name(given["model"]):
        raise ValueError(
            "quantization_config does nothing to a model that is loaded already; "
            "give it to dt.from_pretrained"
        )
    if "quantization_config" in options:
        raise ValueError("quantization_config is given to the trainer and in model_init_kwargs")
    return {"quantization_config": config}


def _for_others(options: dict[str, Any]) -> dict[str, Any]:
    """A revision is one of the trained model's own repository."""
    return {name: value for name, value in options.items() if name != "revision"}


def _reward_model(name: str | os.PathLike[str], mesh: Mesh, options: dict[str, Any]) -> Any:
    """Loads it as one of ours if we have its family, and otherwise, as for BERT, transformers'."""
    hub = {key: options[key] for key in (*HUB, "token") if key in options}
    settings = read_json(fetch(name, [CONFIG], **hub) / CONFIG)
    classes = settings.get("architectures") or []
    if any(each.endswith(("CausalLM", "LMHeadModel", "Generation")) for each in classes):
        raise ValueError(
            f"{name} among reward_funcs is a {classes[0]} and has no score head, "
            "so its rewards would be random; train one with RewardTrainer"
        )
    if as_transformers_reads(settings).get("model_type") in FAMILIES:
        return from_pretrained(name, mesh, **options | SCORE_HEAD)
    only_ours = {field.name for field in fields(EngineOptions)} - {"quantization_config"}
    theirs = {key: value for key, value in options.items() if key not in only_ours}
    theirs |= SCORE_HEAD | {"use_safetensors": True}
    return AutoModelForSequenceClassification.from_pretrained(name, **theirs)
