"""Public checkpoints cut down, for tests that need real weights and tokens but not their number."""

import json

import transformers
from tokenizers import Tokenizer

DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def save_shortened(name, folder, vocabulary, layers):
    """Saves a model's first layers, with its BPE tokenizer's first tokens and its special ones.

    Those tokens are the commonest, and spell any text. The model's head must be tied.
    """
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    stored = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    kept = sorted({*range(vocabulary), *(token["id"] for token in stored["added_tokens"])})
    new_ids = {old: new for new, old in enumerate(kept)}
    for token in stored["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    bpe = stored["model"]
    tokens = {token: new_ids[old] for token, old in bpe["vocab"].items() if old in new_ids}
    bpe["vocab"] = tokens
    bpe["merges"] = [pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= tokens.keys()]
    Tokenizer.from_str(json.dumps(stored)).save(str(folder / "tokenizer.json"))

    config = transformers.AutoConfig.from_pretrained(name)
    config.num_hidden_layers = layers
    model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config)
    embeddings = model.get_input_embeddings().weight.data
    embeddings[: len(kept)] = embeddings[kept]
    model.resize_token_embeddings(len(kept))
    for settings in model.config, model.generation_config:
        settings.bos_token_id = new_ids[settings.bos_token_id]
        settings.eos_token_id = new_ids[settings.eos_token_id]
    model.save_pretrained(folder)
