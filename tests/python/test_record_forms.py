"""ShareGPT, Alpaca and token ids give the tokens of the same chat in `messages`."""

import csv
import io
import json
import re

import datasets
import pandas as pd
import pytest
import torch
import yaml

from chats import ROLE, bot, each_message, tokenizer_with, user
from shardwise._C import ID_BITS, LABELLED
from shardwise._data.settings import Data
from shardwise.errors import InputError
from training import corpus_of, documents_in, rows_of

TEMPLATE = each_message(
    ROLE + "{{ m.role }}: {{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|end|>\n",
    prompt="<|bot|>assistant: ",
    start="{{ tools | tojson if tools }}",
)
SYSTEM = "Be brief."
PAIRS = [('Café; "two", or\nthree?', "007"), ("Colour?", "NA"), ("Sum of\n\n1, 2", "=1+2")]


def system(content):
    return {"role": "system", "content": content}


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


RECORDS = {
    "messages": [{"messages": [system(SYSTEM), user(q), bot(a)]} for q, a in PAIRS],
    "sharegpt": [
        {"id": 1, "conversations": sharegpt(("system", SYSTEM), ("human", q), ("gpt", a))}
        for q, a in PAIRS
    ],
    "sharegpt-as-typed": [
        {"Conversations": sharegpt(("Human", q), ("GPT", a)), "system": SYSTEM} for q, a in PAIRS
    ],
    "sharegpt-with-roles": [
        {"conversation": [user(q), bot(a)], "system": SYSTEM} for q, a in PAIRS
    ],
    "alpaca": [
        {"instruction": first, "input": second or None, "output": a, "system": SYSTEM}
        for q, a in PAIRS
        for first, _, second in [q.partition("\n\n")]
    ],
    "renamed": [{"Frage": q, "Antwort": a, "Rolle": SYSTEM, "text": "other"} for q, a in PAIRS],
}
RENAMED = {"instruction": "Frage", "output": "Antwort", "system": "Rolle"}


def as_spreadsheet(records, path):
    out = io.StringIO()
    cells = ([json.dumps(v) if isinstance(v, list) else v for v in r.values()] for r in records)
    blank = [""] * len(records[0])
    rows = [["My data", *blank[1:]], blank, records[0], *cells, blank]
    csv.writer(out, delimiter=";").writerows(rows)
    path.write_bytes(out.getvalue().encode("utf-8-sig"))


def as_lines(records, path):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


SAVERS = {
    "a.jsonl": as_lines,
    "a.json": lambda records, path: path.write_text(json.dumps(records, indent=2), "utf-16"),
    "wrapped.json": lambda records, path: path.write_text(json.dumps({"data": records})),
    "excel.csv": as_spreadsheet,
    "pandas.csv": lambda records, path: pd.DataFrame(records).to_csv(path),
    "pandas.jsonl": lambda records, path: as_lines(pd.DataFrame(records).to_dict("records"), path),
    "datasets.csv": lambda records, path: datasets.Dataset.from_list(records).to_csv(path),
    "a.parquet": lambda records, path: datasets.Dataset.from_list(records).to_parquet(path),
}


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_with(TEMPLATE)


@pytest.fixture
def read(tmp_path, tokenizer):
    def rows(records, name="a.jsonl", **settings):
        SAVERS[name](records, path := tmp_path / name)
        return rows_of(path, Data(path=path, **{"seq_len": 400} | settings), tokenizer)

    return rows


def learnt(rows, tokenizer):
    return tokenizer.decode(rows[rows & LABELLED != 0] & ID_BITS)


def tokenised(rows):
    for marked in documents_in(rows):
        ids = marked & ID_BITS
        yield {
            "input_ids": ids.tolist(),
            "labels": ids.where(marked & LABELLED != 0, -100).tolist(),
        }


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("form", [*RECORDS, "ids"])
def test_a_chat_has_the_same_tokens_in_each_form_and_file(read, tokenizer, form, name):
    expected = read(RECORDS["messages"])
    assert learnt(expected, tokenizer) == "".join(f"{answer}<|end|>" for _, answer in PAIRS)
    records = RECORDS.get(form) or list(tokenised(expected))
    assert torch.equal(
        read(records, name, columns=RENAMED if form == "renamed" else None), expected
    )


def test_earlier_turns_tools_and_weights(read):
    chat = [user("a"), bot("b"), user("c"), bot("d")]
    alpaca = {"instruction": "c", "output": "d", "history": [["a", "b"]]}
    assert torch.equal(read([alpaca]), read([{"messages": chat}]))

    in_columns = {"conversations": {"role": ["human", "gpt"] * 2, "value": list("abcd")}}
    assert torch.equal(read([in_columns], "a.parquet"), read([{"messages": chat}]))
    sums = [{"messages": [user("2+\n\n2"), bot("4")]}]
    assert torch.equal(read([{"instruction": "2+", "input": 2, "output": 4}]), read(sums))

    tool, call = {"name": "lamp", "parameters": {}}, {"name": "lamp", "arguments": {"on": True}}
    turns = sharegpt(("human", "a"), ("function_call", json.dumps(call)), ("observation", "ok"))
    turns += [
        {"from": "gpt", "value": "wrong", "weight": 0},
        *sharegpt(("human", "?"), ("gpt", "b")),
    ]
    chat = [user("a"), bot("", tool_calls=[{"type": "function", "function": call}])]
    chat += [{"role": "tool", "content": "ok"}, bot("wrong", weight=0), user("?"), bot("b")]
    assert torch.equal(
        read([{"conversations": turns, "tools": json.dumps([tool])}]),
        read([{"messages": chat, "tools": [{"type": "function", "function": tool}]}]),
    )


def test_a_text_beside_another_form_counts_and_is_noted(tmp_path, read, tokenizer):
    record = {"instruction": "a", "output": "b", "text": "a b whole"}
    assert learnt(read([record]), tokenizer).endswith("hole</s>")
    corpus = corpus_of(path := tmp_path / "a.jsonl", Data(path=path), tokenizer)
    assert corpus.summary.sources[0].passed_over == ["instruction", "output"]
    assert learnt(read([record], columns={"text": None}), tokenizer) == "b<|end|>"


def test_token_ids_are_taken_as_they_are(tmp_path, read, tokenizer):
    def learnt_ids(record, **settings):
        rows = read([record], **settings)
        return (rows[rows >= 0] & ID_BITS).tolist(), (rows[rows & LABELLED != 0] & ID_BITS).tolist()

    ids, end = [20, 21, 22, 23], tokenizer.convert_tokens_to_ids("<|end|>")
    assert learnt_ids({"input_ids": [20.0, *ids[1:]]}) == (ids, ids[1:])
    assert learnt_ids({"input_ids": ids, "completion_mask": [0, 0, 1, 1]}) == (ids, ids[2:])
    padded = {"input_ids": [0, *ids, 0], "attention_mask": [0, 1, 1, 1, 1, 0]}
    assert learnt_ids(padded | {"labels": padded["input_ids"]}) == (ids, ids[1:])
    # With nothing but labels it is a text, which runs on, and otherwise it stays whole.
    assert learnt_ids({"input_ids": ids * 9}, seq_len=8, max_len=16)[0] == ids * 9
    assert len(read([{"input_ids": ids * 3}], seq_len=8, max_len=16)) == 1

    read([{"input_ids": [20, end, 21], "labels": [-100, end, -100]}])
    path = tmp_path / "a.jsonl"
    assert corpus_of(path, Data(path=path), tokenizer).summary.stop_ids == [end]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 99999]}, "has 99999 at index 1, but the model has the tokens 0 to"),
        ({"input_ids": [1, -1]}, "has -1 at index 1"),
        ({"input_ids": [1, 2.5]}, "must have whole numbers, but has 2.5"),
        ({"input_ids": [[1, 2]]}, "must have whole numbers"),
        ({"input_ids": [1, 2], "labels": [2]}, '"labels" has 1 items and "input_ids" has 2'),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "must not be shifted"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "not one run of ones"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "must be one document"),
        ({"input_ids": [1] * 20, "labels": [-100] * 19 + [1]}, "more than 16 tokens"),
        ({"input_ids": [1, 2], "labels": [-100, 2], "text": "a"}, "to {text: null}"),
        ({"instruction": "a", "output": None}, '"output" must be a string, got None'),
        ({"instruction": "a", "output": 0.5}, "got 0.5; save the column as text"),
        ({"instruction": "a", "text": "b", "output": "c"}, "to {input: text} if the text belongs"),
        ({"input_ids": [1, 2], "completion_mask": [0, 1], "text": "a"}, "to {text: null}"),
        ({"conversations": sharegpt(("gpt-4", "a"), ("gpt", "b"))}, "is from 'gpt-4'"),
        ({"instruction": "", "output": "b"}, '"instruction" is empty'),
        ({"instruction": "a", "output": "b", "history": ["c"]}, '"history" must be a list such'),
        ({"instruction": "a", "output": "b", "context": "xyz"}, 'has the column "context"'),
        ({"conversations": sharegpt(("human", "a"))}, 'no message has the role "assistant"'),
        ({"conversations": sharegpt(("human", "a"), ("gpt", "b")), "chosen": "c"}, "preferences"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(read, record, message):
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: .*" + re.escape(message)):
        read([{"text": "fine"}, record], max_len=16)


def test_a_row_of_totals_is_no_alpaca_record(read):
    with pytest.raises(InputError, match="line 5 has the instruction 'Sum' and no output"):
        read(
            [{"instruction": "a", "output": "b"}, {"instruction": "Sum", "output": ""}], "excel.csv"
        )


@pytest.mark.parametrize("name", ["a.jsonl", "excel.csv", "pandas.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"Nr": 3, "Frage: kurz": "a", "Antwort": "b"}, "b<|end|>"),
        ({"response": "b", "source": "web", "question": "a"}, "b<|end|>"),
        ({"instruction": "a", "context": "c", "response": "b", "category": "d"}, "b<|end|>"),
        ({"id": "x", "dialog": [user("a"), bot("b")]}, "b<|end|>"),
        ({"id": "x", "body": "\tb"}, "b</s>"),
    ],
)
def test_the_mapping_that_a_refusal_shows_works(read, tokenizer, name, record, answer):
    with pytest.raises(InputError, match=r"data\.columns") as caught:
        read([record], name)
    assert all(f'"{key}"' in str(caught.value) for key in record)
    columns = yaml.safe_load(re.search(r"\{.*?\}", str(caught.value))[0])
    assert learnt(read([record], name, columns=columns), tokenizer) == answer
