"""Preference pairs: from the layouts that data sets have, to the rows of a batch."""

import csv
import json
import warnings

import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from domino_triton.cli.data import show_data
from domino_triton.data.pairs import PairStats, pair_up
from domino_triton.data.tokenizer import BUILT_IN
from domino_triton.data.tokens.corpus import Corpus
from domino_triton.run.settings import Settings
from tests.records import (
    BYTES,
    call,
    corpus_in,
    documents,
    lines,
    marked,
    reply,
    user,
    with_tokens,
    write,
)

CHATML = with_tokens("<|im_start|>", "<|im_end|>", template=BUILT_IN["chatml"].read_text())
SYSTEM = {"role": "system", "content": "Be brief."}
ASK = [user("Why?")]
GOOD = [reply("So.")]
BAD = [reply("No.")]
SIDES = {"chosen": "So.", "rejected": "No."}
WHOLE = {"chosen": ASK + GOOD, "rejected": ASK + BAD}
LAYOUTS = {
    "TRL": {"prompt": ASK, "chosen": GOOD, "rejected": BAD},
    "TRL, implicit": WHOLE,
    "a prompt as text": {"prompt": "Why?", "chosen": GOOD, "rejected": BAD},
    "the prompt again": {"prompt": ASK, **WHOLE},
    "UltraFeedback": {"prompt": "Why?", "messages": ASK + GOOD, "score_chosen": 8.0, **WHOLE},
    "Orca": {"system": "", "question": "Why?", **SIDES},
    "Argilla's Orca": {"input": "Why?", "in_gsm8k_train": False, **SIDES},
    "Argilla": {"Instruction": "Why?", "Chosen Response": "So.", "Rejected Response": "No."},
    "Stack Exchange": {"question": "Why?", "response_j": "So.", "response_k": "No."},
    "SHP": {"history": "Why?", "human_ref_A": "No.", "human_ref_B": "So.", "labels": 0},
    "Arena": {"prompt": ASK, "response_a": "So.", "response_b": "No.", "winner": "model_a"},
    "HelpSteer3": {"context": ASK, "response1": "No.", "response2": "So.", "overall_preference": 2},
    "OpenAI": {"input": {"messages": ASK}, "preferred_output": GOOD, "non_preferred_output": BAD},
    "ms-swift": {"messages": ASK + GOOD, "rejected_response": "No."},
    "LLaMA-Factory": {
        "conversations": [{"from": "human", "value": "Why?"}],
        "chosen": {"from": "gpt", "value": "So."},
        "rejected": {"from": "gpt", "value": "No."},
    },
}


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def chats(context=""):
    prompt = context + turn("user", "Why?") + "<|im_start|>assistant\n"
    return [f"{prompt}\xab{text}<|im_end|>\n\xbb" for text in SIDES.values()]


@pytest.fixture
def file_of(tmp_path):
    def made(*records):
        return write(tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl", lines(*records))

    return made


@pytest.mark.filterwarnings("error")
def test_every_layout_gives_the_same_pair_from_json_csv_and_parquet(tmp_path, file_of):
    paths = [file_of(*LAYOUTS.values())]
    for number, record in enumerate(LAYOUTS.values()):
        paths += [tmp_path / f"{number}.csv", tmp_path / f"{number}.parquet"]
        cells = [each if isinstance(each, str) else json.dumps(each) for each in record.values()]
        with paths[-2].open("w", newline="") as file:
            csv.writer(file).writerows([record, cells])
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), paths[-1])
    assert marked(paths[0], CHATML, objective="reward") == chats() * len(LAYOUTS)
    options = {"files": CHATML, "vocabulary": 259, "objective": "dpo"}
    assert documents(*paths[1:], **options) == documents(paths[0], **options) * 2


def test_a_system_prompt_and_earlier_turns_are_context(file_of):
    earlier = [SYSTEM, user("Hi"), reply("Hello")]
    path = file_of(
        {"system": "Be brief.", "instruction": "Why?", "history": [["Hi", "Hello"]], **SIDES},
        {"prompt": earlier + ASK, **SIDES},
        {side: earlier + chat for side, chat in WHOLE.items()},
        {"system": "Be brief.", "prompt": "Why?", **SIDES},
    )
    system = turn("system", "Be brief.")
    context = system + turn("user", "Hi") + turn("assistant", "Hello")
    assert marked(path, CHATML, objective="dpo") == chats(context) * 3 + chats(system)


def test_tools_and_their_calls_reach_the_template(file_of):
    asked = [*ASK, call("look", {"at": "sky"}), {"role": "tool", "content": "blue"}]
    record = {
        "prompt": asked,
        "tools": [{"name": "look"}],
        "chosen": call("look", {}),
        "rejected": BAD,
    }
    chosen, rejected = marked(file_of(record), CHATML, objective="dpo")
    prompt, _, called = chosen.partition("\xab")
    assert all(part in prompt for part in ('{"name": "look"}', '{"at": "sky"}', "blue"))
    assert called.startswith('<tool_call>\n{"name": "look", "arguments": {}}')
    assert rejected == f"{prompt}\xabNo.<|im_end|>\n\xbb"


def test_text_gets_one_bos_and_one_eos_and_an_implicit_prompt_is_found(file_of):
    asked = "\n\nHuman: Why?\n\nAssistant:"
    path = file_of(
        {"prompt": "It is", "chosen": " so.<|endoftext|>", "rejected": " not."},
        {"chosen": "It is so.", "rejected": "It is sad."},
        {"chosen": asked + " It is so.", "rejected": asked + " It is not."},
        {"question": "Why?", **SIDES},
    )
    want = [
        *[("It is", " so."), ("It is", " not."), ("It is", " so."), ("It is", " sad.")],
        *[(asked, " It is so."), (asked, " It is not."), ("Why?\n", "So."), ("Why?\n", "No.")],
    ]
    assert marked(path, with_tokens(bos="<s>"), objective="dpo") == [
        f"<s>{prompt}\xab{text}<|endoftext|>\xbb" for prompt, text in want
    ]


def test_both_replies_begin_at_one_token_where_the_prompts_end_joins_one_of_them(file_of):
    vocabulary = {"a": 0, ":": 1, "x": 2, "y": 3, ":x": 4}
    core = Tokenizer(models.BPE(vocabulary, [(":", "x")]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    files = BYTES | {"tokenizer.json": core.to_str().encode()}
    path = file_of({"prompt": "a:", "chosen": "x", "rejected": "y"})
    assert documents(path, files=files, objective="dpo") == [[~0, 4, 5], [~0, 1, 3, 5]]


def test_a_reward_is_read_from_the_templates_own_text_where_dpo_adds_a_stop(file_of):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    files = with_tokens(template=template)
    for objective, end in ("reward", ""), ("dpo", "<|endoftext|>"):
        chosen, _ = marked(file_of(WHOLE), files, objective=objective)
        assert chosen == f"user: Why?;assistant: \xabSo.;{end}\xbb"


def test_bad_records_are_refused_by_file_line_and_cause(file_of, tmp_path):
    for record, message in [
        ({"prompt": "a", "completion": "b"}, "needs 'chosen' and 'rejected'.*--objective sft"),
        ({"prompt": "a", "chosen": "b"}, "needs 'chosen' and 'rejected'"),
        ({"prompt": "a", "chosen": 1, "rejected": 0}, "'chosen' is a int, not a string"),
        ({"task": "Add 2 and 2", "chosen": "It is 4", "rejected": "It is 5"}, "'task' would not"),
        (SIDES, "no 'prompt', and its two sides do not begin alike"),
        ({"prompt": "a", "chosen": "a b", "rejected": "a c"}, "both sides begin with the prompt"),
        ({"chosen": GOOD, "rejected": BAD}, "the replies have no prompt"),
        ({"chosen": ASK + GOOD, "rejected": [user("How?"), *BAD]}, "must have the same prompt"),
        ({"prompt": [user("How?")], **WHOLE}, "'prompt' is not how"),
        ({"chosen": ASK, "rejected": ASK + BAD}, "message 1 of a side is a user's"),
        ({"prompt": "How?", **WHOLE}, "'prompt' would not reach the model"),
        ({"prompt": "a", "context": "b", **SIDES}, "'context' would not reach the model"),
        ({"prompt": "a", "question": "b", **SIDES}, "'question' would not reach the model"),
        ({"prompt": "a", "images": ["b.png"], **SIDES}, "only text is trained on"),
        ({"prompt": "a", "weight": 0.5, **SIDES}, "weight is 0.5"),
        (LAYOUTS["Arena"] | {"winner": "left"}, "'winner' is 'left'"),
    ]:
        path = file_of(WHOLE, record)
        with pytest.raises(ValueError, match=f"{path}, line 2: .*{message}"):
            documents(path, files=CHATML, vocabulary=259, objective="dpo")
    for path, message in [
        (file_of(WHOLE), "line 1: .* needs a chat template"),
        (file_of({"margin": "wide", **SIDES}), "line 1: 'margin' is 'wide'"),
        (write(tmp_path / "a.txt", "Some text"), "line 1: this is plain text"),
    ]:
        with pytest.raises(ValueError, match=message):
            documents(path, objective="reward")


def test_no_layout_is_trained_on_in_silence_without_its_objective(file_of):
    for name, record in LAYOUTS.items():
        if "messages" in record:
            expected = pytest.warns(UserWarning, match="without --objective dpo or reward")
        else:
            expected = pytest.raises(ValueError, match=r"preference data.*--objective dpo")
        with expected:
            assert documents(file_of(record), files=CHATML, vocabulary=259), name


def test_what_is_left_out_or_doubtful_is_counted(file_of):
    path = file_of(
        WHOLE,
        {"prompt": ASK, "chosen": GOOD, "rejected": GOOD},
        {"prompt": "a", "chosen": "b", "rejected": "b<|endoftext|>"},
        {"prompt": "a", "chosen": "b", "rejected": None},
        {"prompt": ASK, "chosen": GOOD, "rejected": [reply(" ")]},
        {"train": False, **WHOLE},
        LAYOUTS["Arena"] | {"winner": "tie"},
        {"prompt": "Why?", "chosen": "Why? So.", "rejected": " No."},
        {"question": "", "chosen": "It is so.", "rejected": "It is not."},
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert len(documents(path, files=CHATML, vocabulary=259, objective="dpo")) == 4
    endings = [
        ("2 record(s) whose two sides are the same", 2),
        ("1 record(s) whose rejected is empty", 4),
        ("1 record(s) with a reply that is empty, or not to be trained on", 5),
        ("1 record(s) that a field marks as not to be trained on", 6),
        ("1 record(s) that are ties", 7),
        ("not applied to 1 pair(s) of plain text", 8),
        ("1 record(s) whose prompt is empty", 9),
    ]
    for warning, (words, line) in zip(caught, endings, strict=True):
        assert str(warning.message).endswith(f"{words}, first at {path}, line {line}")


def pair(prompt, chosen="y", rejected="no"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_long_pairs_are_cut_only_for_dpo_and_only_if_they_still_differ(file_of):
    path = file_of(pair("a"), pair("ab", "yyyyy"), pair("abcdef"), pair("a", "xxxxxy", "xxxxxn"))
    samples = pair_up(corpus_in(path, objective="dpo"), 5, None)
    with pytest.warns(UserWarning, match="3 of the 4 .* 1 cut .* 2 left out.* needs --seq 9"):
        PairStats.of(samples).check("--data")
    a, b, n, o, y = b"abnoy"
    ids, mask, labels = samples.rows([samples.pair_at(0), samples.pair_at(1)]).tolist()
    assert ids == [[a, y, 256, 0, 0], [a, n, o, 256, 0], [a, b, y, y, y], [a, b, n, o, 256]]
    assert list(map(sum, mask)) == [3, 4, 5, 5]
    assert labels[1:3] == [[-100, n, o, 256, -100], [-100, -100, y, y, y]]

    for_reward = corpus_in(path, objective="reward")
    assert pair_up(for_reward, 5, None).per_epoch == 1
    with pytest.raises(ValueError, match=r"nothing is left of --data: .* 4 left out, as a reward"):
        PairStats.of(pair_up(for_reward, 3, None)).check("--data")


def test_a_prompt_that_is_trained_on_is_not_held_out(file_of):
    options = {"files": CHATML, "vocabulary": 259, "objective": "dpo"}
    trained = corpus_in(file_of(WHOLE), **options)
    again = {"system": "Be brief.", "question": " Why?\n", "chosen": "A", "rejected": "B"}
    held_out = corpus_in(file_of(again, {"question": "How?", **SIDES}), **options)
    samples = pair_up(held_out, 128, None, trained)
    assert (samples.per_epoch, samples.pair_at(0)) == (1, 1)
    with pytest.warns(UserWarning, match="left out 1 of the 2 .* prompt is in --data too"):
        PairStats.of(samples).check("--eval-data")


def test_each_epoch_has_every_pair_in_a_new_order_and_a_mix_keeps_its_shares(file_of):
    many = corpus_in(file_of(*map(pair, "abcdefgh")), objective="dpo")
    samples = pair_up(many, 8, 3)
    first, second = ([samples.pair_at(8 * epoch + n) for n in range(8)] for epoch in range(2))
    assert sorted(first) == sorted(second) == list(range(8)) != first != second

    few = corpus_in(file_of(*map(pair, "YZ")), objective="dpo")
    mix = pair_up(Corpus.mixed([many, few], [2, 1]), 8, 3)
    prompts = mix.rows(list(map(mix.pair_at, range(mix.per_epoch))))[0, ::2, 0]
    assert bytes(sorted(prompts)) == b"YYZZabcdefgh"


def test_the_data_command_shows_both_sides(file_of, capsys):
    path = file_of(pair("a", "\x1b[31myes"), pair("b"))
    with pytest.warns(UserWarning, match="1 cut"):
        show_data(Settings(data=(str(path),), objective="dpo", seq=7, device="cpu"), 1)
    counts, chosen, rejected = capsys.readouterr().out.split("\n\n")
    assert "pairs      2, and 2 in an epoch" in counts
    assert "on average 5.5 tokens if chosen, and 3.0 if rejected" in counts
    assert chosen.splitlines() == [
        "pair 1, chosen: 10 tokens",
        "  context  'a'",
        "  learnt   '\\x1b[31my'",
        "  cut      'es<|endoftext|>'",
    ]
    assert rejected.startswith("pair 1, rejected: 4 tokens\n")
