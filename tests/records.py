"""Small data files, and what the readers make of them."""

import json
from itertools import groupby

from domino_triton.data.readers.listing import Finder
from domino_triton.data.tokenizer import byte_tokenizer_files, load_tokenizer
from domino_triton.data.tokens.corpus import prepare_corpus
from domino_triton.data.tokens.encoder import Tokenizing

BYTES = byte_tokenizer_files()


def with_tokens(*special, template=None, bos=None):
    """The byte tokenizer's files, with special tokens from 257 up. It puts `bos` before a text."""
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_str(BYTES["tokenizer.json"].decode())
    settings = json.loads(BYTES["tokenizer_config.json"])
    tokenizer.add_special_tokens([*special, bos] if bos else list(special))
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
        settings["bos_token"] = bos
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return {
        name: text.encode()
        for name, text in (files | {"chat_template.jinja": template}).items()
        if text
    }


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def corpus_in(*paths, files=BYTES, vocabulary=257, column=None, held_out=False, objective="sft"):
    found = Finder(held_out).find(list(map(str, paths)))
    return prepare_corpus(found, Tokenizing(files, vocabulary, column, objective=objective))


def documents(*paths, **options):
    corpus = corpus_in(*paths, **options)
    return [corpus.document(n).tolist() for n in range(corpus.documents)]


def as_bytes(*texts):
    return [[*text.encode(), 256] for text in texts]


def marked(path, files=BYTES, **options):
    """Each document's text, with what is trained on between guillemets."""
    decode = load_tokenizer(files).decode
    texts = []
    for first, *rest in documents(path, files=files, vocabulary=2**17, **options):
        runs = groupby([min(first, ~first), *rest], lambda token: token >= 0)
        texts.append(
            "".join(
                f"\xab{decode(list(run))}\xbb" if trained else decode([~n for n in run])
                for trained, run in runs
            )
        )
    return texts


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, arguments):
    return reply(
        None, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}]
    )
