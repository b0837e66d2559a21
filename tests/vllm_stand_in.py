"""A local server that answers TRL's vLLM client, with a transformers model in place of vLLM's.

The requests are real HTTP, and the client is TRL's. vLLM's own package, which sends the tensors
over NCCL, is replaced by a few functions that put them into a queue.
"""

import importlib
import json
import queue
import sys
import tempfile
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from urllib.parse import urlparse

import requests
import torch
import transformers
from safetensors.torch import save_file

from tests.reference import EAGER

WIRE = queue.Queue()
SETTINGS = {
    "weight_transfer_config": {"backend": "nccl"},
    "lora_config": None,
    "model_config": {
        "quantization": None,
        "logprobs_mode": "processed_logprobs",
        "return_sampling_mask": True,
    },
}


class Server:
    """It has no weights until it is sent some, and then loads them as it would a checkpoint.

    State:
        updates  The tensors of each update, by name.
        biases   The latest request's, by token.
        failing  A path that it answers with an error.
    """

    def __init__(self, config):
        self.config = config
        self.updates = []
        self.failing = None
        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http.owner = self
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, daemon=True).start()

    def answer(self, path, body):
        match path:
            case "/v1/models":
                return {"data": [{"id": "policy"}]}
            case "/server_info":
                return {"vllm_config": SETTINGS}
            case "/get_world_size":
                return {"world_size": 1}
            case "/start_weight_update":
                self.updates.append({})
            case "/update_weights":
                self.receive(**body["update_info"])
            case "/finish_weight_update":
                self.load()
            case "/v1/completions":
                return {"choices": list(self.complete(**body))}
        return {"success": True}

    def receive(self, names, dtype_names, shapes):
        for name, dtype, shape in zip(names, dtype_names, shapes, strict=True):
            tensor = WIRE.get(timeout=20)
            assert (tensor.dtype, list(tensor.shape)) == (getattr(torch, dtype), shape), name
            self.updates[-1][name] = tensor

    def load(self):
        with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]):
            self.config.save_pretrained(folder)
            save_file(self.updates[-1], f"{folder}/model.safetensors")
            self.model, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder, output_loading_info=True, **EAGER
            )
        assert not any(report.values()), report

    @torch.no_grad()
    def complete(self, prompt, n, temperature, max_tokens, stop_token_ids, logprobs, **others):
        """Samples with a seed of its own, so that equal weights give equal completions."""
        generator = torch.Generator().manual_seed(len(self.updates))
        self.biases = others.get("logit_bias") or {}
        for ids in (each for each in prompt for _ in range(n)):
            new = []
            values = []
            while len(new) < max_tokens and not (new and new[-1] in stop_token_ids):
                logits = self.model(torch.tensor([ids + new])).logits[0, -1] / temperature
                for token, bias in self.biases.items():
                    logits[int(token) : int(token) + 1] += bias
                new.append(torch.multinomial(logits.softmax(0), 1, generator=generator).item())
                values.append(logits.log_softmax(0)[new[-1]].item())
            listed = {"tokens": [f"token_id:{token}" for token in new], "token_logprobs": values}
            listed["top_logprobs"] = [None] * len(new)
            asked = None if logprobs is None else listed
            yield {"prompt_token_ids": ids, "token_ids": new, "logprobs": asked}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlparse(self.path).path
        server = self.server.owner
        fails = path == server.failing
        answer = "out of order" if fails else server.answer(path, json.loads(body or "{}"))
        self.send_response(400 if fails else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


def _send(iterator, **others):
    for _, tensor in iterator:
        assert tensor.is_contiguous()
        WIRE.put(tensor.detach().clone())


class _TrainerEngine:
    """From vLLM 0.33 on, TRL leaves the requests of an update to vLLM's engine too."""

    model_update_group = None

    @classmethod
    def trainer_init(cls, info, client, source):
        assert info.rank == 0
        engine = cls()
        engine.url = client
        engine.source = source
        return engine

    def send_weights(self):
        def post(path, **body):
            requests.post(f"{self.url}/{path}", json=body).raise_for_status()

        names, dtypes, shapes = zip(*self.source.metadata, strict=True)
        dtype_names = [str(each).removeprefix("torch.") for each in dtypes]
        post("start_weight_update")
        _send(self.source.iter_full())
        described = {"names": names, "dtype_names": dtype_names, "shapes": shapes}
        post("update_weights", update_info=described)
        post("finish_weight_update")


def install(version):
    """Makes TRL see that release of vLLM. It lasts, so it is for a rank's own process."""
    transfer = "vllm.distributed.weight_transfer"
    modules = {
        "vllm": {
            "__version__": version,
            "LLM": None,
            "RequestOutput": None,
            "SamplingParams": None,
        },
        "vllm.sampling_params": {"StructuredOutputsParams": None},
        "vllm.utils.network_utils": {"get_ip": lambda: "127.0.0.1"},
        f"{transfer}.nccl_common": {"trainer_init": lambda info: None},
        f"{transfer}.packed_tensor": {"packed_nccl_broadcast_producer": _send},
        f"{transfer}.base": {
            "ParamMeta": namedtuple("ParamMeta", "name dtype shape"),
            "WeightSource": object,
        },
        f"{transfer}.clients": {"HTTPVLLMWeightSyncClient": lambda url, timeout: url},
        f"{transfer}.nccl_engine": {
            "NCCLTrainerInitInfo": SimpleNamespace,
            "NCCLTrainerWeightTransferEngine": _TrainerEngine,
        },
    }
    for name, contents in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents, __spec__=ModuleSpec(name, None))
    client = importlib.reload(sys.modules["trl.generation.vllm_client"]).VLLMClient
    generation = importlib.reload(sys.modules["trl.generation.vllm_generation"])
    for trainer in "grpo", "rloo":
        sys.modules[f"trl.trainer.{trainer}_trainer"].VLLMGeneration = generation.VLLMGeneration
    sys.modules.pop("domino_triton.integrations.vllm_server", None)

    check = client._check_weight_transfer  # It refuses a CPU, where there is no NCCL.
    client._check_weight_transfer = lambda self, device: check(self, "cuda")
