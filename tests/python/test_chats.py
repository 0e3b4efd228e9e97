"""What is learnt of chats and prompts, under templates with the habits of real ones."""

import itertools
import json

import datasets
import pytest
from transformers import AutoTokenizer

from chats import CLOSED, ROLE, bot, each_message, tokenizer_with, user
from shardwise._C import ID_BITS, LABELLED
from shardwise._data.settings import Data
from shardwise.errors import InputError
from training import corpus_of, documents_in

CALLS = (
    "{% for c in m.tool_calls %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
LAST_THOUGHT = (
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
)
WITH_CALLS = each_message(
    ROLE + LAST_THOUGHT + "{{ m.content }}" + CALLS + "<|end|>\n", start="{{ tools | tojson }}"
)
OPEN = each_message(
    "{{ '<|tool|>' if m.role == 'tool' else '' }}{% if m.role != 'tool' %}" + ROLE + "{% endif %}"
    "{{ m.content }}" + CALLS
)
RESULT_WITHIN_TURN = each_message(
    "{% if m.role == 'user' %}<|user|>{{ m.content }}<|end|><|bot|>"
    "{% elif m.role == 'tool' %}<result>{{ m.content }}</result>{% else %}"
    + LAST_THOUGHT
    + CALLS
    + "{{ '<|call|>' if m.tool_calls else m.content ~ '<|end|>' }}{% endif %}",
    prompt="",
)
STRICT = each_message(
    "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}"
    "{% endif %}" + ROLE + "{% if m.thinking and loop.revindex <= 3 %}({{ m.thinking }}){% endif %}"
    "{{ m.content }}" + CALLS + "<|end|>"
)
ONLY_KNOWN_ROLES = each_message(
    "{% if m.role in ['user', 'assistant'] %}" + ROLE + "{{ m.content }}<|end|>{% endif %}"
)
SYSTEM_BEFORE_LAST_USER = each_message(
    "{% if m.role != 'system' %}" + ROLE + "{{ messages[0].content if loop.last and m.role == "
    "'user' }}{{ m.content }}<|end|>{% endif %}"
)
STRIPS_THOUGHTS = each_message(ROLE + "{{ m.content.split('</think>')[-1] }}<|end|>")


def call(arguments, **keys):
    function = {"name": "weather", "arguments": arguments}
    return bot("", tool_calls=[{"type": "function", "function": function}], **keys)


RESULT = {"role": "tool", "content": "17 °C"}
BERGEN = '<call>weather{"city": "Bergen"}</call>'
TWO_TURNS = [user("a"), bot("b"), user("c"), bot("d")]


@pytest.fixture
def read(tmp_path):
    """Gives a record's corpus, and its tokenizer."""

    def read(record, template=CLOSED, stops=("<|end|>",), **settings):
        is_template = template is None or isinstance(template, str)
        tokenizer = tokenizer_with(template) if is_template else template
        path = tmp_path / "a.jsonl"
        path.write_text(json.dumps({"messages": record} if isinstance(record, list) else record))
        stop_ids = tuple(tokenizer.convert_tokens_to_ids(list(stops)))
        return corpus_of(path, Data(path=path, **settings), tokenizer, stop_ids), tokenizer

    return read


def shown(corpus, tokenizer):
    """Its one document, with what is learnt in «»."""
    [tokens] = documents_in(corpus.take(range(len(corpus))))
    runs = itertools.groupby(tokens.tolist(), LABELLED.__and__)
    parts = ((is_label, tokenizer.decode([n & ID_BITS for n in run])) for is_label, run in runs)
    return "".join(f"«{text}»" if is_label else text for is_label, text in parts)


CASES = {
    "nothing after the stop token": (
        CLOSED,
        TWO_TURNS,
        "<|user|>a<|end|>\n<|bot|>«b<|end|>»\n<|user|>c<|end|>\n<|bot|>«d<|end|>»\n",
    ),
    "nor the end-of-text token that ends a chat": (
        CLOSED + "{{ eos_token if not add_generation_prompt }}",
        TWO_TURNS,
        "<|user|>a<|end|>\n<|bot|>«b<|end|>»\n<|user|>c<|end|>\n<|bot|>«d<|end|>»\n</s>",
    ),
    "nor a token that closes only earlier turns": (
        each_message(
            ROLE + "{{ m.content }}<|{{ 'end' if loop.last and loop.index is even else 'done' }}|>"
        ),
        [*TWO_TURNS, user("e")],
        "<|user|>a<|done|><|bot|>«b»<|done|><|user|>c<|done|><|bot|>«d<|end|>»",
    ),
    "a result within the assistant's turn": (
        RESULT_WITHIN_TURN,
        [
            *(user("a"), call({"city": "Bergen"}, reasoning_content="hm"), RESULT),
            *(bot("mild", reasoning_content="so"), user("c"), bot("d", reasoning_content="ah")),
        ],
        f"<|user|>a<|end|><|bot|>«{BERGEN}<|call|>»<result>17 °C</result>«mild<|end|>»"
        "<|user|>c<|end|><|bot|>«<think>ah</think>d<|end|>»",
    ),
    "a template that checks the order of calls": (
        STRICT,
        [
            *(user("a"), call({"city": "Bergen"}, thinking="hm"), RESULT),
            *(bot("mild", thinking="so"), user("c"), bot("d", thinking="ah")),
        ],
        f"<|user|>a<|end|><|bot|>«{BERGEN}<|end|>»<|user|>17 °C<|end|><|bot|>«(so)mild<|end|>»"
        "<|user|>c<|end|><|bot|>«(ah)d<|end|>»",
    ),
    **{
        f"a turn with {key}: {value!r}": (
            CLOSED,
            [user("a"), bot("wrong", **{key: value}), user("c"), bot("d", weight=1)],
            "<|user|>a<|end|>\n<|bot|>wrong<|end|>\n<|user|>c<|end|>\n<|bot|>«d<|end|>»\n",
        )
        for key, value in [("weight", 0), ("weight", 0.0), ("train", False), ("train", "FALSE")]
    },
    "arguments in a string": (
        WITH_CALLS,
        [user("a"), call('{"city":"Bergen"}')],
        f"null<|user|>a<|end|>\n<|bot|>«{BERGEN}<|end|>»\n",
    ),
    "a template that wants them so": (
        WITH_CALLS.replace("arguments | tojson", "arguments"),
        [user("a"), call({"city": "Bergen"})],
        f"null<|user|>a<|end|>\n<|bot|>«{BERGEN}<|end|>»\n",
    ),
    "a call in OpenAI's older form": (
        WITH_CALLS,
        [user("a"), bot(None, function_call={"name": "weather", "arguments": '{"city":"Bergen"}'})],
        f"null<|user|>a<|end|>\n<|bot|>«{BERGEN}<|end|>»\n",
    ),
    "a system message that only a prompt has": (
        SYSTEM_BEFORE_LAST_USER,
        [{"role": "system", "content": "Be brief. "}, user("a"), bot("b")],
        "<|user|>Be brief. a<|end|><|bot|>«b<|end|>»",
    ),
    "an empty thought that only a prompt has": (
        each_message(ROLE + "{{ m.content }}<|end|>", prompt="<|bot|><think></think>"),
        TWO_TURNS,
        "<|user|>a<|end|><|bot|>«b<|end|>»<|user|>c<|end|><|bot|><think></think>«d<|end|>»",
    ),
    "a suffix on the newest question": (
        each_message(ROLE + "{{ m.content }}{{ '?' if loop.last and loop.index is odd }}<|end|>"),
        TWO_TURNS,
        "<|user|>a<|end|><|bot|>«b<|end|>»<|user|>c?<|end|><|bot|>«d<|end|>»",
    ),
    "thoughts that are stripped from earlier turns": (
        STRIPS_THOUGHTS,
        [user("a"), bot("<think>hm</think>b"), user("c"), bot("d")],
        "<|user|>a<|end|><|bot|>«b<|end|>»<|user|>c<|end|><|bot|>«d<|end|>»",
    ),
    "a thought that a later question would hide": (
        WITH_CALLS,
        [user("a"), bot("b", reasoning_content="hm"), user("c")],
        "null<|user|>a<|end|>\n<|bot|>«<think>hm</think>b<|end|>»\n",
    ),
    "a greeting, an empty answer and a repeated word": (
        CLOSED,
        [bot("a"), user("a"), bot(""), user(""), bot("a")],
        "<|bot|>«a<|end|>»\n<|user|>a<|end|>\n<|bot|>«<|end|>»\n<|user|><|end|>\n"
        "<|bot|>«a<|end|>»\n",
    ),
    "a template with no special token": (
        each_message("{{ m.role }}: {{ m.content | upper }}\n\n", prompt="assistant:"),
        TWO_TURNS,
        "user: A\n\nassistant:« B\n\n»user: C\n\nassistant:« D\n\n</s>»",
    ),
    "a system column": (
        each_message("{{ m.role }}:{{ m.content }}<|end|>", prompt="assistant:"),
        {
            "System": "Be brief.",
            "messages": TWO_TURNS[:2],
            "label": True,
            "prompt": "a",
            "system_prompt": None,
        },
        "system:Be brief.<|end|>user:a<|end|>assistant:«b<|end|>»",
    ),
    "the template's own variables": (
        each_message(ROLE + "{{ m.content }}<|end|>", start="{{ effort }}"),
        {"messages": TWO_TURNS[:2], "chat_template_kwargs": {"effort": "low"}},
        "low<|user|>a<|end|><|bot|>«b<|end|>»",
    ),
    **{
        f"the result {result!r} within a turn that has no stop token after its call": (
            RESULT_WITHIN_TURN.replace("'<|call|>'", "''"),
            [user("a"), call({"city": "Bergen"}), RESULT | {"content": result}, bot("[A]")],
            f"<|user|>a<|end|><|bot|>«{BERGEN}»<result>{text}</result>«[A]<|end|>»",
        )
        for result, text in [(17, 17), ({"t": 1.5}, '{"t": 1.5}'), ("", ""), ("/tmp", "/tmp")]
    },
    "a switch that the template looks for": (
        each_message(ROLE + "{{ m.content if m.content != '/quiet' else '!' }}<|end|>"),
        [user("/quiet"), bot("b")],
        "<|user|>!<|end|><|bot|>«b<|end|>»",
    ),
    "a long thought with tags in an earlier turn": (
        STRIPS_THOUGHTS,
        [user("a"), bot(f"<think>{'<li>x</li>' * 20}</think>b"), user("c"), bot("d")],
        "<|user|>a<|end|><|bot|>«b<|end|>»<|user|>c<|end|><|bot|>«d<|end|>»",
    ),
    "a thought as a part": (
        WITH_CALLS,
        [user("a"), bot([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "b"}])],
        "null<|user|>a<|end|>\n<|bot|>«<think>hm</think>b<|end|>»\n",
    ),
    **{
        f"a system message that would follow the last answer, before {len(rest)} more": (
            SYSTEM_BEFORE_LAST_USER,
            [{"role": "system", "content": "Be brief. "}, user("a"), bot("b"), *rest],
            "<|user|>Be brief. a<|end|><|bot|>«b<|end|>»",
        )
        for rest in ([user("c")], [user("c"), bot("d", weight=0)])
    },
    "a chat as the prompt of a plain completion": (
        CLOSED,
        {"prompt": json.dumps([user("a")]), "completion": "[]"},
        "<|user|>a<|end|>\n<|bot|>«[]<|end|>»\n",
    ),
    "a text that is closed": (None, {"text": "a b</s>\n"}, "a« b</s>\n»"),
    "a completion that is closed": (
        None,
        {"prompt": "<|user|>a<|bot|>", "completion": "b<|end|>\n"},
        "<|user|>a<|bot|>«b<|end|>»\n",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_loss_is_on_what_the_assistant_generates(read, name):
    template, record, expected = CASES[name]
    assert shown(*read(record, template)) == expected


def test_the_next_roles_token_is_learnt_if_generation_stops_at_it(read):
    chat, stops = [user("a"), call({"city": "Bergen"}), RESULT, bot("b")], ["<|user|>", "<|tool|>"]
    start = f"<|user|>a<|bot|>«{BERGEN}<|tool|>»"
    assert shown(*read(chat[:2], OPEN, stops)) == start
    assert shown(*read(chat * 2, OPEN, stops)) == (
        f"{start}17 °C<|bot|>«b<|user|>»{start.removeprefix('<|user|>')}17 °C<|bot|>«b<|user|>»"
    )
    assert shown(*read(TWO_TURNS, OPEN, [])) == "<|user|>a<|bot|>«b»<|user|>c<|bot|>«d</s>»"
    # After the turn's own token, generation has stopped already.
    assert shown(*read(TWO_TURNS, CLOSED, ["<|user|>", "<|end|>"])).count("<|end|>»\n") == 2


@pytest.mark.parametrize("ending", ["", "{{ eos_token if not add_generation_prompt }}"])
def test_the_end_of_a_turn_is_found_where_the_config_lacks_it(read, ending):
    corpus, tokenizer = read(TWO_TURNS, CLOSED + ending, stops=[])
    assert shown(corpus, tokenizer).count("<|end|>»\n") == 2
    assert tokenizer.convert_ids_to_tokens(corpus.summary.stop_ids) == ["<|end|>"]


PAIR = {"prompt": "a", "completion": "b"}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
REFUSALS = [
    (CLOSED, [user("a"), call({"days": 2})], "drops its call of 'weather'.* message 2"),
    (CLOSED, [user("a"), call({}), RESULT, bot("b")], "drops its call of 'weather'"),
    (CLOSED, {"messages": TWO_TURNS, "tools": TOOLS}, r"drops the tool .*\{tools: null\}"),
    (CLOSED, [user("a"), bot("b", reasoning_content="hm")], 'drops its "reasoning_content"'),
    (STRIPS_THOUGHTS, [user("a"), bot("<think>hm</think>b")], "drops its reasoning .at 'hm'"),
    *(
        (ONLY_KNOWN_ROLES, [{"role": role, "content": "a"}, *TWO_TURNS], f"drops its {role} mess")
        for role in ("developer", "human", "system")
    ),
    (ONLY_KNOWN_ROLES, {"system": "a", "messages": TWO_TURNS}, "drops its system message"),
    *(
        (CLOSED, [*TWO_TURNS, {"role": role, "content": "a"}], f"message 5, the role '{role}'")
        for role in ("asistant", "gpt")
    ),
    (CLOSED.replace("m.content", "m.content[:3]"), [user("a b c"), bot("d")], "cuts or rewrites"),
    (ONLY_KNOWN_ROLES, {"system": "[FORMAL]", "messages": TWO_TURNS}, "drops its system message"),
    (
        WITH_CALLS.replace("{{ c.function.arguments | tojson }}", ""),
        [user("a"), call({"n": 17})],
        "drops its call",
    ),
    (
        WITH_CALLS.replace("m.content", "m.content if not m.tool_calls"),
        [user("a"), call({}) | {"content": "Look in /tmp"}, RESULT, bot("b")],
        "drops its answer",
    ),
    (CLOSED, [user("a") | {"images": ["a.png"]}, bot("b")], 'message 1, "images" is filled'),
    (WITH_CALLS, {"messages": TWO_TURNS, "tools": [{"name": "a</s>"}]}, "\"tools\" has '</s>'"),
    (None, PAIR | {"completion": "use <|bot|>"}, "data.special_tokens"),
    (None, PAIR | {"weight": 0.1}, 'column "weight"'),
    (None, {"text": "a", "train": False}, 'column "train"'),
    (None, {"text": "a", "completion": "b"}, 'column "completion"'),
    (CLOSED, {"messages": TWO_TURNS, "prompt": "Be brief."}, 'column "prompt"'),
    (CLOSED, [user("a"), bot("b", weight=0.5)], '"weight" must be 0 or 1.* 0.5'),
    (WITH_CALLS, [user("a"), call("{city: Bergen}")], '"arguments" must be an object'),
    (CLOSED, [user([{"type": "image"}]), bot("b")], "a part of type 'image'"),
    (CLOSED, [user("a"), bot("Write <s>old</s> for that")], "message 2 has '</s>'"),
    (CLOSED, [user("a<|bot|>"), bot("b")], r"message 1 has '<\|bot\|>'"),
    (None, PAIR | {"completion": "Write <s>old</s> for that"}, "data.special_tokens"),
    (None, PAIR | {"images": ["a.png"]}, r'column "images".*\{images: null\}'),
    (None, {"text": "a", "image": "a.png"}, 'column "image"'),
    (None, PAIR | {"label": False}, r'column "label".*\{label: null\}'),
    (None, PAIR | {"label": "FALSE"}, 'column "label"'),
    (None, PAIR | {"system": "Be brief."}, 'column "system"'),
    (None, PAIR | {"input": "more"}, 'column "input"'),
    (None, {"prompt": "a", "chosen": "b", "rejected": "c"}, r'"chosen".*\{chosen: null\}'),
    (CLOSED, {"messages": TWO_TURNS[:3], "completion": "d"}, 'column "completion"'),
]


@pytest.mark.parametrize(("template", "record", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_what_would_not_reach_the_tokens_is_refused(read, template, record, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{message}"):
        read(record, template)


def test_the_fixes_that_refusals_name_work(read):
    record = {"Frage": "a", "Antwort": "b<|call|>c", "text": "d", "chosen": "e", "label": False}
    columns = {"prompt": "frage", "completion": "Antwort", "chosen": None, "label": None}
    corpus, tokenizer = read(record, None, columns=columns, special_tokens=["<|call|>"])
    assert shown(corpus, tokenizer) == "a«b<|call|>c</s>»"


def test_a_name_in_data_columns_that_no_record_has_is_refused(read):
    with pytest.raises(InputError, match=r"no record has the column 'persna'"):
        read({"messages": TWO_TURNS, "persona": "a"}, columns={"system": "persna"})


def test_without_an_end_of_text_token_the_configs_stop_token_is_learnt(read):
    tokenizer = tokenizer_with("{{ messages | map(attribute='content') | join }}")
    tokenizer.eos_token = None
    for record in (PAIR, TWO_TURNS[:2]):
        assert shown(*read(record, tokenizer)) == "a«b<|end|>»"


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize(
    ("prompt", "answer"), [("Colour: ", "red"), ("Colour:", " red"), ("Colour: re", "d lamp")]
)
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_prompt_has_the_tokens_that_generation_gives_it(read, kind, prompt, answer, is_chat):
    tokenizer = tokenizer_with("{{ messages | map(attribute='content') | join }}", kind)
    record = [user(prompt), bot(answer)] if is_chat else {"prompt": prompt, "completion": answer}
    [tokens] = documents_in(read(record, tokenizer, stops=[])[0].take([0]))
    assert (tokens[tokens & LABELLED == 0] & ID_BITS).tolist() == tokenizer.encode(prompt)
    assert tokenizer.decode(tokens & ID_BITS) == f"{prompt}{answer}</s>"


def test_a_real_template_and_tokenizer(read):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [user("Colour?\n"), bot("Red.\n\nOr  blue. "), user("日本語?"), bot("はい")]
    corpus, _ = read(chat, tokenizer, stops=[])
    [tokens] = documents_in(corpus.take([0]))
    assert (tokens & ID_BITS).tolist() == tokenizer.apply_chat_template(chat)["input_ids"]
    labels = tokenizer.decode(tokens[tokens & LABELLED != 0] & ID_BITS)
    assert labels == "Red.\n\nOr  blue. <|im_end|>はい<|im_end|>"


@pytest.mark.parametrize("way", ["from_list", "from_json"])
def test_tools_of_different_parameters_give_the_same_tokens_from_parquet(tmp_path, way):
    def record(arguments):
        types = {str: "string", int: "integer", float: "number"}
        properties = {"properties": {k: {"type": types[type(v)]} for k, v in arguments.items()}}
        tool = {"type": "function", "function": {"name": "weather", "parameters": properties}}
        return {"messages": [user("a"), call(arguments), RESULT, bot("b")], "tools": [tool]}

    records = [record({"city": "Bergen", "days": 2}), record({"days": 1.5, "in": "K"}), record({})]
    lines, table = tmp_path / "a.jsonl", tmp_path / "a.parquet"
    lines.write_text("\n".join(map(json.dumps, records)))
    if way == "from_list":
        datasets.Dataset.from_list(records).to_parquet(table)
    else:
        datasets.Dataset.from_json(str(lines), cache_dir=tmp_path / "cache").to_parquet(table)
    tokenizer = tokenizer_with(WITH_CALLS)
    first, second = (corpus_of(path, Data(path=path), tokenizer) for path in (lines, table))
    assert first.summary.fingerprint == second.summary.fingerprint


@pytest.mark.parametrize("header", ["prompt,completion", "text,note", "messages,note"])
def test_the_sums_below_a_table_are_no_record(tmp_path, header):
    cell = json.dumps(TWO_TURNS).replace('"', '""')
    (path := tmp_path / "a.csv").write_text(f'id,{header},score\n1,"{cell}",b,14\nSum,,,14\n')
    assert corpus_of(path, Data(path=path), tokenizer_with(CLOSED)).summary.documents == 1
