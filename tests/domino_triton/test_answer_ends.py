"""gpt-oss's labels under TRL's SFTTrainer, with its real template."""

import datasets
import trl

import domino_triton as dt
from domino_triton.data.tokenizer import byte_tokenizer_files, load_tokenizer
from tests.domino_triton.test_published_templates import source_of
from tests.domino_triton.test_trl import SFT
from tests.ranks import mesh, on_ranks
from tests.records import reply, user
from tests.reference import config_of
from tests.trainers import settings

SPECIAL = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"]


@on_ranks(1)
def test_only_the_end_of_an_earlier_answer_loses_its_label(tmp_path):
    tokenizer = load_tokenizer(byte_tokenizer_files())
    tokenizer.add_special_tokens({"eos_token": "<|return|>"})
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = source_of("gptoss")
    chats = [
        [user("q"), reply("one"), user("r"), reply("two"), user("s"), reply("three")],
        [user("q"), reply("four", thinking="hm")],
    ]
    data = datasets.Dataset.from_dict(
        {"text": [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]}
    )
    link = mesh()
    for padding_free in False, True:
        config = config_of("gpt_oss", vocab_size=len(tokenizer), max_position_embeddings=1024)
        options = settings(tmp_path, max_steps=1, padding_free=padding_free, max_length=None)
        trainer = SFT(
            model=dt.from_config(config, link),
            args=trl.SFTConfig(**options),
            train_dataset=data,
            processing_class=tokenizer,
        )
        batch = trainer.data_collator(list(trainer.train_dataset))
        ids = batch["input_ids"].flatten()
        ends = (ids == tokenizer.convert_tokens_to_ids("<|end|>")).nonzero().flatten().tolist()
        labels = batch["labels"].flatten()
        untrained = [tokenizer.decode(ids[at - 3 : at]) for at in ends if labels[at] == -100]
        assert untrained == ["one", "two"]
        assert any(tokenizer.decode(ids[at - 2 : at]) == "hm" for at in ends)
        assert (labels == tokenizer.eos_token_id).sum() == 2
        assert trainer.train().training_loss > 0
