"""What is trained on in each form of record. In the expected texts it stands between guillemets."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st

from domino_triton.data.chats import templates
from domino_triton.data.chats.conversations import Conversation
from domino_triton.data.tokenizer import BUILT_IN, load_tokenizer
from domino_triton.data.tokens import encoder
from domino_triton.run.settings import Settings
from domino_triton.run.sources import RunSources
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

# "<" opens a turn and "$" ends one.
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
TOOLS = "{% if tools %}<tools>{{ tools | tojson }}${% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)


def each_turn(body, after=PROMPT):
    return TOOLS + "{% for m in messages %}" + body + "{% endfor %}" + after


PLAIN = each_turn("<{{ m.role }}>{{ m.content }}" + CALLS + "$ ")
# Only the last reply keeps its reasoning, and it opens with an empty block if it has none.
THINKING = each_turn(
    "<{{ m.role }}>{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content | trim }}" + CALLS + "$ "
)
TAGGED = each_turn(
    "<{{ m.role }}>{% if m.role == 'assistant' %}"
    "~{% generation %}{{ m.content }}$ {% endgeneration %}"
    "{% else %}{{ m.content }}$ {% endif %}"
)
SYSTEM_IN_LOOP = each_turn(
    "{% if loop.first %}<system>Be a helper$ {% endif %}<{{ m.role }}>{{ m.content }}$ "
)
NO_THOUGHTS = each_turn(
    "<{{ m.role }}>{{ m.content.split('</think>')[-1] }}$",
    "{% if add_generation_prompt %}<assistant><think>{% endif %}",
)
INSTRUCT = each_turn(
    "{% if m.role == 'user' %}[{{ m.content }}]{% else %}{{ m.content }}${% endif %}", ""
)
NO_PROMPT = each_turn("{{ m.role }}:{% if loop.last %}(last){% endif %}{{ m.content }}$", "")
EOS_AFTER = each_turn(
    "<{{ m.role }}>{{ m.content }}$", "{{ '<assistant>' if add_generation_prompt else eos_token }}"
)
CLOSED_BY_NEXT = each_turn(
    "{{ '' if loop.first else '$' }}<{{ m.role }}>{{ m.content }}", "$" + PROMPT
)
BY_INDEX = (
    "{% for i in range(messages | length) %}{% set m = messages[i] %}"
    "<{{ m.role }}>{{ m.content }}${% endfor %}"
)
REBUILT = (
    "{% set n = namespace(turns=[]) %}{% for m in messages %}"
    "{% set n.turns = n.turns + [(m.role, m.content)] %}"
    "{% endfor %}{% for role, text in n.turns %}{{ loop.index }}<{{ role }}>{{ text }}${% endfor %}"
)
# No loop prints anything, so only renderings of the chat's beginnings can show its replies.
ACCUMULATING = (
    "{% set n = namespace(text='') %}{% for m in messages %}"
    "{% set n.text = n.text ~ '<' ~ m.role ~ '>' ~ m.content ~ '$' %}{% endfor %}{{ n.text }}"
)
DUMPING = TAGGED.replace("<{{ m.role }}>", "{{ m | length }}").replace("~", "").replace("$ ", "$")
WHITE_SPACE = """{%- for m in messages if m.role != 'x' %}
    {%- if m.role == 'system' %}{% continue %}{% endif %}
<{{ m.role }}>{  {{- m.content }}$
  {% endfor +%}
{% if add_generation_prompt %}<assistant>{ {%- endif %}"""
CHAT = [user("Say a"), reply("a"), user("a$"), reply("x = 1\n"), user("Bye"), reply("Bye")]
WEATHER = [{"name": "weather"}]
USING_A_TOOL = [
    user("Oslo?"),
    call("weather", {"city": "Oslo"}),
    {"role": "tool", "content": "3"},
    reply("Cold"),
]
TWO_CALLS = reply("", tool_calls=2 * call("weather", {"city": "Oslo"})["tool_calls"])
USED = (
    '<tools>[{"name": "weather"}]$<user>Oslo?$ <assistant>«weather{"city": "Oslo"}$» '
    "<tool>3$ <assistant>«Cold$» "
)

TOKENIZER = load_tokenizer(with_tokens("$"))

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def trained(tmp_path):
    def of(record, template=PLAIN, **tokenizer):
        record = {"messages": record} if isinstance(record, list) else record
        (text,) = marked(
            write(tmp_path / "a.jsonl", lines(record)),
            with_tokens("$", template=template, **tokenizer),
        )
        return text

    return of


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            PLAIN,
            CHAT,
            "<user>Say a$ <assistant>«a$» <user>a$$ <assistant>«x = 1\n$» "
            "<user>Bye$ <assistant>«Bye$» ",
        ),
        (
            THINKING,
            CHAT[:4] + CHAT[:2],
            "<user>Say a$ <assistant>«a$» <user>a$$ <assistant>«x = 1$» "
            "<user>Say a$ <assistant>«<think></think>a$» ",
        ),
        (
            THINKING,
            USING_A_TOOL,
            '<user>Oslo?$ <assistant>«weather{"city": "Oslo"}$» '
            "<tool>3$ <assistant>«<think></think>Cold$» ",
        ),
        (
            THINKING,
            [user("q"), reply("a", reasoning="hm")],
            "<user>q$ <assistant>«<think>hm</think>a$» ",
        ),
        (
            SYSTEM_IN_LOOP,
            [reply("a"), user("q"), reply("b")],
            "<system>Be a helper$ <assistant>«a$» <user>q$ <assistant>«b$» ",
        ),
        (
            PLAIN,
            [user("q"), reply("a", weight=0), reply("b", weight=1)],
            "<user>q$ <assistant>a$ <assistant>«b$» ",
        ),
        (
            TAGGED,
            [user("q"), reply("a", weight=0), user("r"), reply("b")],
            "<user>q$ <assistant>~a$ <user>r$ <assistant>~«b$ »",
        ),
        (DUMPING, [user("q"), reply("a"), reply("b", weight=0)], "2q$2«a$»2b$"),
        (PLAIN, [user("q"), reply("a$")], "<user>q$ <assistant>«a$» "),
        (NO_THOUGHTS, [user("q"), reply("<tt>")], "<user>q$<assistant>«<tt>$»"),
        (
            INSTRUCT,
            [user("q"), reply("<think>b</think>a"), user("r"), reply("[")],
            "[q]«<think>b</think>a$»[r]«[$»",
        ),
        (NO_PROMPT, CHAT[:2] * 2, "user:Say a$assistant:«a$»user:Say a$assistant:(last)«a$»"),
        (
            EOS_AFTER,
            CHAT[:2] * 2,
            "<user>Say a$<assistant>«a$»<user>Say a$<assistant>«a$»<|endoftext|>",
        ),
        (CLOSED_BY_NEXT, CHAT[:2] * 2, "<user>Say a$<assistant>«a$»<user>Say a$<assistant>«a$»"),
        (BY_INDEX + PROMPT, CHAT[:2] * 2, "<user>Say a$<assistant>«a$»<user>Say a$<assistant>«a$»"),
        (REBUILT, CHAT[:2] * 2, "1<user>Say a$2<assistant>«a$»3<user>Say a$4<assistant>«a$»"),
        (
            ACCUMULATING + PROMPT,
            CHAT[:2] * 2,
            "<user>Say a$<assistant>«a$»<user>Say a$<assistant>«a$»",
        ),
        (
            PLAIN,
            [user("q"), reply(" "), user("r"), reply("b")],
            "<user>q$ <assistant> $ <user>r$ <assistant>«b$» ",
        ),
        (
            PLAIN.replace("$", "."),
            CHAT[:2] * 2,
            "<user>Say a. <assistant>«a.» <user>Say a. <assistant>«a.<|endoftext|>» ",
        ),
        (EOS_AFTER.replace("$", ""), CHAT[:2], "<user>Say a<assistant>«a<|endoftext|>»"),
        (
            TAGGED.replace("$ {% endgeneration %}", "{% endgeneration %}$ "),
            CHAT[:2] * 2,
            "<user>Say a$ <assistant>~«a$» <user>Say a$ <assistant>~«a$» ",
        ),
        (
            WHITE_SPACE,
            [{"role": "system", "content": ""}, *CHAT[:2]],
            "<user>{Say a$\n<assistant>{«a$»\n\n",
        ),
    ],
    ids=range(22),
)
def test_a_reply_is_trained_on_from_its_prompt_through_its_end_of_turn(
    trained, template, messages, expected
):
    assert trained(messages, template) == expected


@given(
    st.lists(
        st.tuples(
            st.booleans(), st.lists(st.sampled_from(["a", " ", "\n", "<assistant>", "$<user>"]))
        )
    )
)
def test_no_text_is_found_in_the_wrong_place(turns):
    """Against transformers' own mask, for the same template with generation tags."""
    messages = [
        (reply if replies else user)("".join(words)) for replies, words in [*turns, (True, ["a"])]
    ]
    rest = THINKING.partition("<{{ m.role }}>")[2].partition("$")[0] + "$"
    replying = "<assistant>{% generation %}" + rest + "{% endgeneration %}"
    tagged = "{% if m.role == 'user' %}<user>" + rest + "{% else %}" + replying + "{% endif %} "
    options = {
        "chat_template": each_turn(tagged),
        "return_assistant_tokens_mask": True,
        "return_dict": True,
    }
    mask = TOKENIZER.apply_chat_template(messages, **options)["assistant_masks"]
    chat = Conversation(
        messages, [n for n, message in enumerate(messages) if message["role"] == "assistant"], {}
    )
    text, spans, *_ = templates.ChatTemplate(TOKENIZER, THINKING).render(chat, "")
    assert [int(any(a <= n < b for a, b in spans)) for n in range(len(text))] == mask


@pytest.mark.parametrize(
    "record",
    [
        {"messages": USING_A_TOOL, "tools": WEATHER},
        {"messages": json.dumps(USING_A_TOOL), "tools": json.dumps(WEATHER)},
        {
            "messages": [USING_A_TOOL[0], call("weather", '{"city": "Oslo"}'), *USING_A_TOOL[2:]],
            "tools": WEATHER,
        },
        {"prompt": USING_A_TOOL[:1], "completion": USING_A_TOOL[1:], "tools": WEATHER},
        {
            "conversations": [
                {"from": "human", "value": "Oslo?"},
                {
                    "from": "function_call",
                    "value": '{"name": "weather", "arguments": {"city": "Oslo"}}',
                },
                {"from": "observation", "value": 3},
                {"from": "gpt", "value": [{"type": "text", "text": "Cold"}]},
            ],
            "tools": json.dumps(WEATHER),
        },
    ],
    ids=range(5),
)
def test_tools_and_calls_in_each_spelling(trained, record):
    assert trained(record) == USED


@pytest.mark.parametrize(
    "printed", ["{{ c.function.arguments }}", "{{ '' + c.function.arguments }}"]
)
def test_a_template_that_takes_arguments_as_text_gets_json(trained, printed):
    template = PLAIN.replace("{{ c.function.arguments | tojson }}", printed)
    assert trained({"messages": USING_A_TOOL, "tools": WEATHER}, template) == USED


def test_a_call_in_parquet_keeps_only_its_own_arguments(trained, tmp_path):
    rows = [{"messages": [user("q"), call("f", {name: 1})], "tools": [{name: 2}]} for name in "ab"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert marked(tmp_path / "a.parquet", with_tokens("$", template=PLAIN)) == [
        f'<tools>[{{"{name}": 2}}]$<user>q$ <assistant>«f{{"{name}": 1}}$» ' for name in "ab"
    ]
    exported = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()[0]
    assert "null" in json.dumps(exported) and "null" not in trained(exported)
    assert '{"a": null}' in trained([user("q"), call("f", {"a": None})])


@pytest.mark.parametrize(
    ("template", "record", "what"),
    [
        (NO_THOUGHTS, [user("q"), reply("<think>hm</think>a")], "the reasoning .* of message 2"),
        (PLAIN, [user("q"), reply("a", reasoning_content="hm")], "the reasoning"),
        (THINKING, [user("q"), reply("a", thinking="hm"), *CHAT], "the reasoning .* of message 2"),
        (EOS_AFTER, USING_A_TOOL, "a tool call of message 2"),
        (
            PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            [user("q"), TWO_CALLS],
            "a tool call",
        ),
        (
            PLAIN.replace("{{ c.function.arguments | tojson }}", ""),
            USING_A_TOOL,
            "the arguments of a tool call",
        ),
        (BY_INDEX + PROMPT, {"messages": CHAT[:2], "tools": WEATHER}, "the tools"),
        (
            WHITE_SPACE,
            {"messages": CHAT[:2], "system": "s"},
            "the text of message 1, whose role is system",
        ),
    ],
    ids=range(8),
)
def test_a_template_that_leaves_something_out_is_refused_with_the_way_out(
    trained, template, record, what
):
    with pytest.raises(
        ValueError, match=rf"a.jsonl, line 1: the chat template leaves out {what}.*--chat-template"
    ):
        trained(record, template)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            [user("q"), {"role": "asistant", "content": "a"}, *CHAT],
            "the role 'asistant'.*rename it",
        ),
        (
            {"prompt": repr(CHAT[:1]), "completion": repr(CHAT[1:2])},
            "'prompt' is a string that is not valid JSON",
        ),
        ({"messages": CHAT, "documents": [{"text": "a"}]}, "leaves out the documents"),
        (
            {"messages": [{"role": "system", "content": "a"}, *CHAT], "system": "b"},
            "'system' differs",
        ),
        ({"messages": CHAT[:3], "response": "b"}, "'response' would not be trained on"),
        ({"messages": CHAT, "loss_mask": [0, 1, 0, 0, 0, 1]}, "the record's loss_mask is"),
        (
            [user("q") | {"train": True}, reply("a")],
            "a user message's 'train' asks for it to be trained on",
        ),
        ([user("q"), reply("a", loss_weight=0.5)], "loss_weight is 0.5"),
        ([user("q"), reply("a", mask=1)], "has 'mask', which may say what to train on"),
        ([user("q"), reply("ab", train_detail=[{"begin_offset": 1}])], "has 'train_detail'"),
        (
            [user("q"), reply([{"type": "text", "text": "a", "train": False}])],
            "trained on whole or not at all",
        ),
    ],
    ids=range(11),
)
def test_what_cannot_be_honoured_is_refused(trained, record, message):
    with pytest.raises(ValueError, match=message):
        trained(record)


@pytest.mark.parametrize(
    "name", ["loss", "train", "trainable", "masked", "loss_weight", "step_loss_mask", "label"]
)
def test_a_flag_keeps_a_reply_or_a_record_out_of_training(trained, name, tmp_path):
    numbers = name in ("loss_weight", "step_loss_mask")
    no, yes = (0, 1.0) if numbers else (name == "masked", name != "masked")
    messages = [
        user("q") | {name: no},
        reply("a", **{name: no}),
        user("r"),
        reply("b", **{name: yes}),
    ]
    assert trained(messages) == "<user>q$ <assistant>a$ <user>r$ <assistant>«b$» "
    records = [
        {"prompt": "q", "completion": "bad", name: no},
        {"prompt": "q", "completion": "good", name: yes},
    ]
    as_table = "\n".join(
        [",".join(records[0]), *(",".join(map(str, each.values())) for each in records)]
    )
    for file in write(tmp_path / "{a}.jsonl", lines(*records)), write(tmp_path / "a.csv", as_table):
        for _ in "made", "cached":
            with pytest.warns(
                match=r"left out 1 record\(s\) that a field marks as not to be trained on, first"
            ):
                assert marked(file) == [f"q«good{END}»"]


def test_fields_that_change_nothing_are_let_be(trained):
    assert trained({"text": "ab", "label": False, "train_set_name": "x"}) == f"a«b{END}»"
    mapped = {
        "prompt": "Add: 1 2",
        "completion": "3",
        "instruction": "Add",
        "context": "1 2",
        "input_length": "short",
    }
    assert trained(mapped | {"label": "sums"}) == f"Add: 1 2«3{END}»"
    own_role = PLAIN.replace("{{ m.role }}", "{{ 'note' if m.role == 'memo' else m.role }}")
    assert (
        trained([{"role": "memo", "content": "m"}, reply("a")], own_role)
        == "<note>m$ <assistant>«a$» "
    )


def test_a_chat_with_tools_takes_the_template_for_them(tmp_path):
    file = write(
        tmp_path / "a.jsonl",
        lines({"messages": CHAT[:2]}, {"messages": USING_A_TOOL, "tools": WEATHER}),
    )
    named = [{"name": "default", "template": INSTRUCT}, {"name": "tool_use", "template": PLAIN}]
    files = with_tokens("$")
    settings = json.loads(files["tokenizer_config.json"]) | {"chat_template": named}
    for name, data in (files | {"tokenizer_config.json": json.dumps(settings)}).items():
        write(tmp_path / "listed" / name, data)
    transformers.AutoTokenizer.from_pretrained(tmp_path / "listed").save_pretrained(
        tmp_path / "saved"
    )
    for folder in str(tmp_path / "listed"), str(tmp_path / "saved"):
        for flags in (
            {"tokenizer": folder},
            {"tokenizer": str(tmp_path / "listed"), "chat_template": folder},
        ):
            exported = RunSources(Settings(**flags)).files_for_export([])
            assert marked(file, exported) == ["[Say a]«a$»", USED]
            assert load_tokenizer(exported).chat_template == {
                "default": INSTRUCT,
                "tool_use": PLAIN,
            }
    assert load_tokenizer(
        RunSources(Settings(tokenizer=folder, chat_template="chatml")).files_for_export([])
    ).chat_template == (BUILT_IN["chatml"].read_text())


def test_tokens_that_come_with_labels_name_their_end_of_turn(tmp_path):
    file = write(
        tmp_path / "a.jsonl",
        lines({"input_ids": [257, 97, 258, 10], "labels": [-100, 97, 258, 10]}),
    )
    assert corpus_in(
        file, files=with_tokens("<|im_start|>", "<|im_end|>"), vocabulary=259
    ).stops == [258, 256]


def test_only_tokens_need_no_tokenizer(tmp_path):
    assert documents(
        write(tmp_path / "a.json", '{"input_ids": [1, 2], "labels": [-100, 2]}'), files={}
    ) == [[~1, 2]]
    with pytest.raises(ValueError, match="the model has no tokenizer files"):
        documents(write(tmp_path / "a.txt", "text"), files={})


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (ACCUMULATING + "{{ messages | length }}", r"where the reply in message 2 .*generation %}"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}",
            "template takes over",
        ),
        ("{{ 'a' * 10**10 }}", "template takes over"),
        ("{{ raise_exception('no thanks') }}", "line 1: the chat template refuses it: no thanks"),
        ("{% for %}", "line 1: the chat template refuses it"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused(trained, template, message, monkeypatch):
    monkeypatch.setattr(templates, "SECONDS", 0.3)
    with pytest.raises(ValueError, match=message):
        trained(CHAT, template)


@pytest.mark.parametrize(
    "template",
    [PLAIN, THINKING, TAGGED, SYSTEM_IN_LOOP, NO_THOUGHTS, INSTRUCT, BY_INDEX + PROMPT, REBUILT],
    ids=range(8),
)
def test_the_work_grows_with_a_chats_length_and_no_faster(trained, template, monkeypatch):
    def counting(self, messages, *arguments, real=templates.ChatTemplate._apply, **options):
        rendered.append(len(messages))
        return real(self, messages, *arguments, **options)

    rendered = []
    monkeypatch.setattr(templates.ChatTemplate, "_apply", counting)
    assert trained(CHAT[:2] * 1000, template).count("«") == 1000 and sum(rendered) < 6 * 2000


def test_the_built_in_template(tmp_path):
    files = with_tokens("<|im_start|>", "<|im_end|>", template=BUILT_IN["chatml"].read_text())
    messages = [*USING_A_TOOL[:3], reply("Cold", reasoning_content="hm")]
    file = write(
        tmp_path / "a.jsonl", lines({"messages": messages, "tools": WEATHER, "system": "Be brief."})
    )
    assert marked(file, files)[0].replace("<|im_start|>", "<").replace("<|im_end|>", "$") == (
        '<system\nBe brief.\n\nTools that you may call:\n{"name": "weather"}$\n<user\nOslo?$\n'
        '<assistant\n«<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'
        "</tool_call>$»\n"
        "<tool\n3$\n<assistant\n«<think>\nhm\n</think>\n\nCold$»\n"
    )
    corpus = corpus_in(file, files=files, vocabulary=259)
    assert (corpus.stops, corpus.control_tokens) == ([258, 256], [257, 258])


END = "<|endoftext|>"


@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        ({"text": f"^a{END}"}, None, f"^«a{END}»"),
        ({"text": f"^^a{END}{END}\n"}, None, f"^«a{END}»"),
        ({"content": "a", "path": "a.py"}, None, f"^«a{END}»"),
        ({"prompt": "^a", "completion": f"b{END}"}, None, f"^a«b{END}»"),
        (
            {"instruction": "Add", "input": "1 2", "output": "3", "text": "x"},
            None,
            f"^Add\n\n1 2\n«3{END}»",
        ),
        (
            {"instruction": "Add", "input": "1 2", "output": "3"},
            "{{ bos_token }}" + INSTRUCT,
            "^[Add\n\n1 2]«3$»",
        ),
        (
            {"instruction": "b", "input": "", "output": "c", "history": [["q", "a"]]},
            INSTRUCT,
            "[q]«a$»[b]«c$»",
        ),
        (
            {"prompt": [user("q"), reply("a"), user("r")], "completion": [reply("b")]},
            INSTRUCT,
            "[q]a$[r]«b$»",
        ),
        ({"prompt": [user("q")], "completion": "b"}, INSTRUCT, "[q]«b$»"),
        (
            {"messages": CHAT[:2], "chat_template_kwargs": {"x": 7}},
            "{{ x }}" + INSTRUCT,
            "7[Say a]«a$»",
        ),
        (
            {"input_ids": [97, 98, 99, 100], "labels": [-100, -100, 99, -100], "text": "x"},
            None,
            "ab«c»d",
        ),
        (
            {"input_ids": [0, 97, 98], "labels": [0, 97, 98], "attention_mask": [0, 1, 1]},
            None,
            "a«b»",
        ),
        ({"input_ids": [97, 98, 99], "completion_mask": [0, 0, 1]}, None, "ab«c»"),
        ({"input_ids": [97, 98]}, None, "a«b»"),
    ],
    ids=range(14),
)
def test_each_form_of_record_with_one_bos_and_one_eos(trained, record, template, expected):
    assert trained(record, template, bos="^") == expected


def test_a_text_column_of_another_name(tmp_path):
    assert marked(write(tmp_path / "a.jsonl", lines({"id": 1, "body": "ab"})), column="body") == [
        f"a«b{END}»"
    ]
    assert marked(write(tmp_path / "a.csv", "text,Body\nx,ab\n"), column="Body") == [f"a«b{END}»"]
    with pytest.raises(ValueError, match="line 1: the text column 'story' is missing"):
        marked(tmp_path / "a.jsonl", column="story")


def _word_pieces():
    """A tokenizer that, like SentencePiece, puts a space before a text."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {piece: n for n, piece in enumerate([END, "▁", "\n", "a", "b", ".", "ab", "▁ab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("▁", "ab")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return BYTES | {"tokenizer.json": tokenizer.to_str().encode()}


@pytest.mark.parametrize("files", [BYTES, _word_pieces()], ids=["bytes", "word pieces"])
def test_a_long_record_is_tokenized_in_stretches_to_the_same_tokens(files, tmp_path, monkeypatch):
    def spying(self, stretches, texts, real=encoder.Encoder._tokenize):
        sizes.extend(len(stretch.text) for stretch in stretches)
        return real(self, stretches, texts)

    text = "ab b.\nab ab " * 20 + "ab.\n" * 20 + "." * 70
    sizes = []
    records = lines({"text": text}, {"prompt": text, "completion": text})
    whole = documents(write(tmp_path / "a.jsonl", records), files=files)
    monkeypatch.setattr(encoder, "STRETCH", 16)
    monkeypatch.setattr(encoder.Encoder, "_tokenize", spying)
    assert documents(write(tmp_path / "b.jsonl", records), files=files) == whole
    assert max(sizes) <= 32


@pytest.mark.hub
def test_gpt2_trains_on_its_end_of_text(tmp_path):
    file = write(tmp_path / "a.jsonl", lines({"prompt": "Legs on a beetle:", "completion": " six"}))
    document = RunSources(Settings(model="distilbert/distilgpt2", data=(str(file),))).data.document(
        0
    )
    assert document[document >= 0].tolist() == [2237, 50256]


@pytest.mark.hub
def test_a_real_template_from_another_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        snapshot_download(f"{name}-Instruct", allow_patterns="tokenizer_config.json")
    except OSError as error:  # A mirror of the hub may lack it.
        pytest.skip(f"the hub does not serve {name}-Instruct ({type(error).__name__})")
    files = RunSources(Settings(model=name, chat_template=f"{name}-Instruct")).tokenizer_files
    messages = [reply("a"), *CHAT[:2]]
    (text,) = marked(write(tmp_path / "a.jsonl", lines({"messages": messages})), files)
    assert re.findall("«(.*?)»", text) == ["a<|im_end|>"] * 2 and "SmolLM" in text.partition("«")[0]
    assert re.sub("[«»]", "", text) == load_tokenizer(files).apply_chat_template(
        messages, tokenize=False
    )
