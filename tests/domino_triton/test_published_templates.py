"""The labels that published chat templates give, and Kimi's tokenizer without its code.

The real templates are TRL's copies. Its `_training` ones have generation tags, and are a reference.
"""

import base64
import datetime
import json
import re
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import pytest
from jinja2.sandbox import SandboxedEnvironment

from domino_triton.data.chats import templates
from domino_triton.data.chats.conversations import make_conversation, parse_messages
from domino_triton.data.chats.early_exits import with_early_exits
from domino_triton.data.tokenizer import load_tokenizer
from domino_triton.models.files import kimi_tokenizer
from domino_triton.run.settings import Settings
from domino_triton.run.sources import RunSources
from tests.records import call, documents, lines, marked, reply, user, with_tokens, write

TRL = Path(find_spec("trl").origin).with_name("chat_templates")
RESULT = {"role": "tool", "content": "3"}
CALL = call("f", {"x": 1})
THINKING_CALL = CALL | {"thinking": "hm"}
CHAT = [user("q"), reply("a"), user("r"), reply("b")]
TWO_ROUNDS = [user("q"), CALL, RESULT, call("g", {"y": 2}), RESULT, *CHAT[1:]]
SORTING = ("def apply_chat_template(self, chat, tools):", "tools = deep_sort_dict(tools)")


def source_of(name):
    return (TRL / f"{name}.jinja").read_text()


def chat_template(source):
    """The template with a tokenizer in which, as in GLM's, tags such as <think> are not special."""
    special = re.findall(r"<\|[\w/]+\|?>|<\w+\|>|<\uff5c.+?\uff5c>", source)
    tokenizer = load_tokenizer(with_tokens(*sorted(set(special)), bos="^"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return templates.ChatTemplate(tokenizer, source)


@cache
def published(name):
    return chat_template(source_of(name))


def rendered(template, messages, **record):
    parsed = parse_messages(json.dumps(messages), "messages", "here")
    return template.render(make_conversation(parsed, record, "here"), "here")


def learnt(template, messages, **record):
    text, spans, stops = rendered(template, messages, **record)
    return [text[start:end] for start, end in spans], stops


@pytest.mark.parametrize(
    ("name", "chats"),
    [
        ("gptoss", [[user("q"), THINKING_CALL]]),
        ("glm4moe", [[user("q"), THINKING_CALL], [user("q"), THINKING_CALL, RESULT, reply("b")]]),
        ("gemma4_v5", [[user("q"), THINKING_CALL, RESULT, reply("b", thinking="so")]]),
        ("gemma4_v9", [[user("q"), THINKING_CALL]]),
        ("gemma4_v10", [[user("q"), THINKING_CALL, RESULT, reply("b", thinking="so")]]),
        ("deepseekv3_v4", []),
    ],
)
def test_the_trained_tokens_are_those_between_trls_generation_tags(name, chats):
    template = published(name)
    tokenizer = template.tokenizer
    for messages in CHAT, TWO_ROUNDS, [user("q"), CALL, RESULT], *chats:
        text, spans, _ = rendered(template, messages, enable_thinking=True)
        tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ours = [
            token
            for token, (first, after) in zip(tokens.input_ids, tokens.offset_mapping, strict=True)
            if any(start < after and first < end for start, end in spans)
        ]
        theirs = tokenizer.apply_chat_template(
            parse_messages(json.dumps(messages), "messages", "here"),
            chat_template=source_of(f"{name}_training"),
            return_assistant_tokens_mask=True,
            enable_thinking=True,
        )
        pairs = zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
        want = tokenizer.decode([token for token, is_trained in pairs if is_trained])
        want = want.replace("<|message|>a<|end|>", "<|message|>a")  # That is no stop in gpt-oss.
        assert tokenizer.decode(ours) == want.replace("<turn|>\n", "<turn|>")


@pytest.mark.parametrize("name", ["gptoss", "gptoss_training"])
def test_gpt_oss_learns_to_end_an_answer_only_in_a_stop(name):
    template = published(name)
    final = "<|channel|>final<|message|>"
    analysis = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    assert learnt(template, [*CHAT[:3], reply("b", thinking="hm")]) == (
        [f"{final}a", f"{analysis}{final}b<|return|>"],
        {"<|return|>"},
    )
    for messages in CHAT * 2, TWO_ROUNDS, [*CHAT, user("s"), THINKING_CALL]:
        replies, stops = learnt(template, messages)
        assert {each for text in replies for each in re.findall(r"<\|\w+\|>$", text)} == stops
        assert stops <= {"<|return|>", "<|call|>"}


def test_an_end_that_also_closes_the_last_reply_is_trained_in_every_turn():
    template = chat_template(
        "{% for m in messages %}<|{{ m.role }}|>{% if m.thinking %}{{ m.thinking }}<|end|>"
        "{% endif %}{{ m.content }}<|end|>{% endfor %}"
    )
    assert learnt(template, CHAT) == (["a<|end|>", "b<|end|>"], {"<|end|>"})


def test_gpt_oss_takes_one_call_a_message_and_the_text_beside_it_as_reasoning():
    template = published("gptoss")
    want = rendered(template, [user("q"), CALL | {"thinking": "hm\n\nlet me"}])
    for fields in {"content": "<think>hm</think>let me"}, {"content": "let me", "thinking": "hm"}:
        assert rendered(template, [user("q"), CALL | fields]) == want
    with pytest.raises(ValueError, match=r"message 2, .* its own message(?!.*(chatml|NAME))"):
        rendered(template, [user("q"), CALL | {"tool_calls": CALL["tool_calls"] * 2}])


@pytest.mark.parametrize("name", ["gemma4_v9", "gemma4_v10"])
def test_gemma_is_trained_after_the_empty_channel_with_which_it_is_prompted(name):
    template = published(name)
    tagged = published(f"{name}_training")
    unweighted = [user("q"), CALL | {"weight": 0}, RESULT, reply("b")]
    for messages in CHAT, TWO_ROUNDS, TWO_ROUNDS[:6], unweighted, [user("q"), THINKING_CALL]:
        for options in {}, {"enable_thinking": True}:
            want = rendered(tagged, messages, **options).text
            assert rendered(template, messages, **options).text == want
    prompt = template.tokenizer.apply_chat_template(
        CHAT[:3],
        chat_template=source_of(name),
        add_generation_prompt=True,
        tokenize=False,
    )
    text, spans, _ = rendered(template, [*CHAT, user("s")])
    assert text[: spans[-1][0]] == prompt
    assert [text[start:end] for start, end in spans] == ["a<turn|>", "b<turn|>"]
    assert learnt(template, [user("q"), CALL])[0] == [
        "<|tool_call>call:f{x:1}<tool_call|><|tool_response>"
    ]
    with pytest.raises(ValueError, match=r"message 3 contains the special token <\|tool_response>"):
        rendered(template, [user("q"), CALL, RESULT | {"content": "<|tool_response>"}, reply("b")])


@pytest.mark.parametrize("name", ["gemma4_v4", "gemma4_v6", "gemma4_v9"])
def test_earlier_gemma_templates_never_train_a_think_block_as_text(name):
    with pytest.raises(ValueError, match=r"leaves out the reasoning .* of message 2"):
        rendered(published(name), [user("q"), reply("<think>hm</think>b")])


def test_gpt_oss_learns_its_channels_and_never_stops_at_the_end_of_one():
    template = published("gptoss")
    analysis = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    final = "<|channel|>final<|message|>b<|return|>"
    called = ' to=functions.f<|channel|>commentary json<|message|>{"x": 1}<|call|>'
    earlier = [user("q"), CALL | {"content": "hm", "weight": 0}, RESULT]
    for messages, spans, stop in [
        ([user("q"), reply("b", thinking="hm")], [analysis + final], "<|return|>"),
        ([user("q"), reply("<think>\nhm\n</think>\n\nb")], [analysis + final], "<|return|>"),
        ([user("q"), reply("b", thinking="hm"), user("r")], [analysis + final], "<|return|>"),
        ([*CHAT[2:], user("s"), reply("c", weight=0)], [final], "<|return|>"),
        ([user("q"), reply("a", thinking="x", weight=0), *CHAT[2:]], [final], "<|return|>"),
        ([user("q"), THINKING_CALL, RESULT], [analysis + called], "<|call|>"),
        ([*earlier, reply("b")], [final], "<|return|>"),
    ]:
        assert learnt(template, messages) == (spans, {stop})
    for first in THINKING_CALL, CALL | {"content": "hm"}:
        with pytest.raises(
            ValueError, match=r"reasoning .* of message 2.*end a chat at each reply"
        ):
            rendered(template, [user("q"), first, RESULT, reply("b")])


def test_glm_stops_by_opening_the_next_turn_and_gemma_by_opening_a_result():
    assert learnt(published("glm4moe"), TWO_ROUNDS)[1] == {"<|user|>", "<|observation|>"}
    assert learnt(published("glm4moe"), [*CHAT[:2], reply("b", weight=0)])[1] == set()
    assert learnt(published("glm4moe"), [user("q"), reply("a<|user|>")])[0] == [
        "\n<think></think>\na<|user|>"
    ]

    gemma = published("gemma4_v5")
    assert learnt(gemma, TWO_ROUNDS)[1] == {"<turn|>", "<|tool_response>"}
    in_one = CALL | {"content": "b", "tool_responses": [{"name": "f", "response": {"y": 3}}]}
    assert learnt(gemma, [user("q"), in_one])[0] == [
        "<|tool_call>call:f{x:1}<tool_call|><|tool_response>",
        "b<turn|>",
    ]
    quoting = RESULT | {"content": "<tool_response|>3<|tool_response>"}
    assert learnt(gemma, [user("q"), CALL, quoting, reply("b")]) == learnt(
        gemma, [user("q"), in_one]
    )
    with pytest.raises(ValueError, match="give each result as a message with the role tool"):
        rendered(published("gemma4_v6"), [user("q"), in_one])
    assert learnt(published("gemma4_v10"), [user("q"), reply("b", thinking="hm")])[0] == [
        "<|channel>thought\nhm\n<channel|>b<turn|>"
    ]


def test_a_call_is_known_by_its_id_where_the_template_prints_no_name():
    like_kimis = chat_template(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )

    def chat(call_id):
        return [user("q"), CALL | {"tool_calls": [CALL["tool_calls"][0] | {"id": call_id}]}]

    assert learnt(like_kimis, chat("functions.f:0"))[0] == ['functions.f:0{"x": 1}<|end|>']
    with pytest.raises(ValueError, match=r'leaves out a tool call.*its id.*"functions\.NAME:0"'):
        rendered(like_kimis, chat("call_1"))


@pytest.mark.parametrize("name", ["gptoss", "glm4moe", "gemma4_v5"])
def test_a_templates_own_work_grows_with_a_chats_length_and_no_faster(name, monkeypatch):
    def counting(self, *arguments, real=SandboxedEnvironment.getattr):
        lookups[-1] += 1
        return real(self, *arguments)

    template = published(name)
    messages = parse_messages(json.dumps(TWO_ROUNDS * 2), "messages", "here")
    as_published = template.tokenizer.apply_chat_template(
        messages,
        chat_template=source_of(name),
        tokenize=False,
    )
    assert rendered(template, messages).text.removesuffix("<|user|>") == as_published
    lookups = []
    monkeypatch.setattr(SandboxedEnvironment, "getattr", counting)
    for rounds in 4, 16:
        lookups.append(0)
        assert len(rendered(template, TWO_ROUNDS * rounds).spans) == 4 * rounds
    assert 3 * lookups[0] < lookups[1] < 4.2 * lookups[0]
    for calls in 16, 64:
        lookups.append(0)
        rendered(template, [user("q"), *[CALL, RESULT] * calls, reply("b")])
    assert 3 * lookups[2] < lookups[3] < 4.2 * lookups[2]


@pytest.mark.parametrize(
    "before",
    ["", "{# {% for #}", "{% raw -%} {% for a in b %} {%- endraw %}\r\n", "{{ '{% for ' }} {#- #}"],
)
@pytest.mark.parametrize("items", ["x + ['%}']", "x[1:]", "(x + ['-%}'])[1:]", "x[:1]"])
def test_an_early_exit_changes_no_text(before, items):
    source = (
        f"{{% set n = namespace(found=false) %}}{before} \n {{%- for m in {items} -%}} \n"
        "{% if m == 2 %}{% set n.found = true %}{% endif %}{% endfor %} {{ n.found }}"
    )
    rewritten = with_early_exits(source)
    assert "break" in rewritten
    render = partial(published("glm4moe").tokenizer.apply_chat_template, CHAT, tokenize=False)
    assert render(chat_template=rewritten, x=[1, 2, 3]) == render(chat_template=source, x=[1, 2, 3])


@pytest.mark.parametrize(
    "body",
    [
        "{% if not m.hidden %}{{ m }}{% endif %}",
        "{% if not n.found %}{{ m }}{% else %}.{% endif %}",
        "{% if m %}{% set n.found = true %}{% endif %}{{ m }}",
        "{% if next_one() %}{% set n.found = true %}{% endif %}",
        "{% if m %}{% set n.found = true %}{% else %}{% set n.found = false %}{% endif %}",
    ],
)
def test_a_loop_that_may_have_more_to_do_runs_to_its_end(body):
    source = "{% for m in messages %}" + body + "{% endfor %}"
    assert with_early_exits(source) == source


def test_gpt_oss_keeps_a_runs_first_date(tmp_path):
    for name, data in with_tokens("<|end|>", "<|return|>", template=source_of("gptoss")).items():
        write(tmp_path / "tokenizer" / name, data)
    file = write(tmp_path / "a.jsonl", lines({"messages": CHAT}))
    given = {"model": "llama3-8b", "tokenizer": str(tmp_path / "tokenizer"), "data": (str(file),)}
    first = RunSources(Settings(**given), datetime.date(2026, 1, 31))
    tomorrow = datetime.date(2026, 2, 1)
    resumed = RunSources(Settings(**given, template_date=str(first.template_date)), tomorrow)
    assert resumed.data.parts == first.data.parts
    assert b"Current date: 2026-01-31" in bytes(t % 256 for t in ~resumed.data.document(0))
    assert RunSources(Settings(**given), tomorrow).data.fingerprint != first.data.fingerprint


def kimis_files(*code):
    """Kimi's tokenizer as it is published, with more lines of `code` in its module."""
    words = [b"aB", b"Bc", "\u4e2d".encode()[:2], "\u4e2d".encode(), "\u4e2da".encode()]
    tokens = [*(bytes([byte]) for byte in range(256)), *words]
    turns = (
        "{% if tools %}{{ tools_ts_str or tools | tojson }}{% endif %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    )
    added = {"261": "[BOS]", "262": "[EOS]", "265": "<|im_end|>"}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            n: {"content": each, "special": True} for n, each in added.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[EOS]",
        "chat_template": turns,
    }
    vocabulary = b"".join(b"%s %d\n" % (base64.b64encode(t), n) for n, t in enumerate(tokens))
    module = "\n".join(["raise SystemExit", *kimi_tokenizer.WORDS, *code])
    return {
        "tiktoken.model": vocabulary,
        "tokenizer_config.json": json.dumps(settings).encode(),
        "tokenization_kimi.py": module.encode(),
    }


def test_kimis_tools_are_sorted_as_its_code_sorts_them():
    def declared(*code, **record):
        tokenizer = load_tokenizer(kimis_files(*code))
        template = templates.ChatTemplate(tokenizer, tokenizer.chat_template)
        tools = [{"b": [{"d": 1, "c": 2}], "a": 3}]
        return rendered(template, CHAT, tools=tools, **record).text.partition("user:")[0]

    assert declared() == '[{"b": [{"d": 1, "c": 2}], "a": 3}]'
    assert declared(*SORTING) == '[{"a": 3, "b": [{"c": 2, "d": 1}]}]'
    assert declared(*SORTING, "tools_ts_str", chat_template_kwargs={"tools_ts_str": "ts"}) == "ts"
    with pytest.raises(ValueError, match=r"here: .* declares tools in TypeScript"):
        declared(*SORTING, "tools_ts_str")
    with pytest.raises(ValueError, match="changes chats in a way that we do not know"):
        declared(SORTING[0])


def test_kimis_tokenizer_is_read_without_running_its_code(tmp_path):
    files = kimis_files() | {"config.json": b'{"model_type": "deepseek_v3"}'}
    # Its pattern parts a word before a capital, and after Chinese. transformers' default does not.
    text = write(tmp_path / "a.jsonl", lines({"text": "aBc \u4e2da<|im_end|>"}))
    assert documents(text, files=files, vocabulary=266) == [[97, 257, 32, 259, 97, 265, 262]]
    chat = write(tmp_path / "b.jsonl", lines({"messages": CHAT[:2]}))
    assert marked(chat, files) == ["user:q<|im_end|>assistant:\xaba<|im_end|>\xbb"]

    for changes, message in [
        ({"tokenization_kimi.py": b"PATTERN = '.'"}, "without running its own code; give --tok"),
        ({"tiktoken.model": files["tiktoken.model"][9:]}, "tiktoken.model"),
        ({"tiktoken.model": b"version https://git-lfs"}, "tiktoken.model has a line that is no"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_tokenizer(files | changes)
