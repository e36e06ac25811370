"""Other toolkits' shapes, and tables as people save them."""

import gzip
import json
from pathlib import Path

import openpyxl
import pytest

import alignkit
from alignkit import UserError
from tests.support import runs, tiny
from tests.support.preparing import chat_pair, pair, prepared, write_csv
from tests.support.tiny import assistant, user

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT, PLAIN = chat_pair("Q", "good", "bad"), pair("Q", "good", "bad")
UNPAIRED = {"prompt": [user("Q")], "completion": [assistant("bad")], "label": False}
SIDES = {"prompt": "Q", "answer1": "bad", "answer2": "good"}


def said(speaker, text):
    return {"from": speaker, "value": text}


def annotation(cancelled=False, **value):
    return {"was_cancelled": cancelled, "result": [{"from_name": "pw", "value": value}]}


SHAPES = {
    "transcript": (
        {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"},
        CHAT,
    ),
    "sharegpt pair": (
        {"conversations": [said("system", "Be brief."), said("human", "Q")]}
        | {"chosen": said("gpt", "good"), "rejected": said("gpt", "bad")},
        chat_pair([SYSTEM, user("Q")], "good", "bad"),
    ),
    "sharegpt": (
        {"system": "Be brief.", "conversations": [said("human", "Q"), said("gpt", "A")]},
        {"messages": [SYSTEM, user("Q"), assistant("A")]},
    ),
    "sharegpt label": ({"conversations": [said("human", "Q"), said("gpt", "bad")], "kto_tag": False}, UNPAIRED),
    "messages with a label": ({"messages": [user("Q"), assistant("bad")], "label": False}, UNPAIRED),
    "alpaca": (
        {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi", "Hello"]]},
        {"prompt": [user("Hi"), assistant("Hello"), user("Add.\n\n1, 2")], "completion": [assistant("3")]},
    ),
    "openai": (
        {"input": {"messages": [user("Q")], "tools": []}}
        | {"preferred_output": [assistant("good")], "non_preferred_output": [assistant("bad")]},
        CHAT,
    ),
    "orca": (
        {"system": "Be brief.", "question": "Q", "chosen": "It is good", "rejected": "It is bad"},
        chat_pair([SYSTEM, user("Q")], "It is good", "It is bad"),
    ),
    "longer names": ({"prompt": "Q", "chosen_response": "good", "rejected_response": "bad"}, PLAIN),
    "an answer": ({"prompt": "Q", "context": "C", "response": "A"}, {"prompt": "Q", "completion": "A"}),
    "a context": (SIDES | {"context": "C", "winner": "b"}, pair("Q\n\nC", "good", "bad")),
    "argilla stars": ({"fields": SIDES, "responses": {"rating_1": [{"value": 1}], "rating_2": [{"value": 4}]}}, PLAIN),
    "scores": ({"prompt": "Q", "responses": ["bad", "good", "fair"], "scores": [1, 9, 5]}, PLAIN),
    "ranks": ({"prompt": "Q", "responses": ["bad", "good", "fair"], "ranks": [3, 1, 2]}, PLAIN),
    "score columns": (SIDES | {"score1": 1, "score2": "1.5"}, PLAIN),
    "votes": ({"Question": "Q", "Response A": "bad", "Response B": "good", "Votes": ["B", "a", "b"]}, CHAT),
    "annotators": (SIDES | {"annotator1": 2, "annotator2": 0, "annotator3": 2}, PLAIN),
    "a prompt's id beside its text": (SIDES | {"prompt": 8, "text": "Q", "winner": "right"}, CHAT),
    "thumbs": ({"question": "Q", "answer": "bad", "feedback": "👎"}, UNPAIRED),
    "label studio": (
        {"data": SIDES, "annotations": [annotation(selected="right"), annotation(True, selected="left")]},
        PLAIN,
    ),
    "label studio ranker": (
        {"data": {"prompt": "Q", "items": [{"id": "x", "body": "bad"}, {"id": "y", "body": "good"}]}}
        | {"annotations": [annotation(ranker={"rank": ["y", "x"]})]},
        PLAIN,
    ),
    "argilla": (
        {"fields": SIDES, "responses": {"preference": [{"value": "answer2"}], "note": [{"value": "close"}]}},
        PLAIN,
    ),
    "argilla flat": (
        SIDES | {"best.responses": [1, 2], "best.responses.status": ["discarded", "submitted"]},
        PLAIN,
    ),
    "argilla 1": (
        {"fields": SIDES, "responses": [{"status": "submitted", "values": {"ranking": {"value": [
            {"value": "answer1", "rank": 2}, {"value": "answer2", "rank": 1}]}}}]},
        PLAIN,
    ),
}  # fmt: skip


@pytest.mark.parametrize(("row", "expected"), SHAPES.values(), ids=SHAPES)
def test_a_shape_is_recognised_in_json_and_in_a_table(row, expected):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
    assert prepared(tiny.write_rows("a.jsonl", [row])).train == [expected]
    assert prepared(write_csv("a.csv", [list(row), cells])).train == [expected]


def test_training_reads_a_raw_file_as_it_reads_the_prepared_one(recipe):
    rows = [
        {"conversations": [said("human", row["prompt"])]} | {k: said("gpt", row[k]) for k in ("chosen", "rejected")}
        for row in tiny.pairs(6, chat=False)
    ]
    alignkit.train(recipe, {"data.train": tiny.write_rows("raw.jsonl", rows)})
    alignkit.train(recipe, {"data.train": prepared("raw.jsonl").path, "output_dir": "other"})
    runs.assert_same_run("run", "other")


def test_an_unknown_role_is_reported_with_its_row(recipe, caplog):
    rows = [{"conversations": [said("human", "Q"), said(role, "A")]} for role in ("gpt", "narrator")]
    (rejected,) = prepared(tiny.write_rows("a.jsonl", rows)).rejected
    assert (rejected["place"], rejected["row"]) == ("a.jsonl, line 2", rows[1]) and "narrator" in rejected["detail"]
    assert "a.jsonl, line 2: has the unknown role" in caplog.text
    with pytest.raises(UserError, match="line 2: has the unknown role 'narrator'"):
        alignkit.check(recipe, {"method": "sft", "data.train": "a.jsonl"})


def test_transcripts_split_at_the_last_turn_that_both_share():
    start = "\n\nHuman: Q\n\nAssistant: "
    rows = [
        {"chosen": f"{start}say\n\nAssistant: yes", "rejected": f"{start}say\n\nAssistant: no"},
        {"chosen": f"{start}a\n\nHuman: R\n\nAssistant: z", "rejected": f"{start}b\n\nHuman: R\n\nAssistant: z"},
        {"chosen": f"{start}c\n\nHuman: R\n\nAssistant: y", "rejected": f"{start}c\n\nHuman: R\n\nAssistant: n"},
        {"chosen": f"{start}d", "rejected": start},
    ]
    result = prepared(rows)
    assert result.train == [
        chat_pair("Q", "say\n\nAssistant: yes", "say\n\nAssistant: no"),
        pair([user("Q")], *([assistant(text), user("R"), assistant("z")] for text in "ab")),
        chat_pair([user("Q"), assistant("c"), user("R")], "y", "n"),
    ]
    assert result.reasons == ["empty_answer"]


def test_a_tree_gives_a_pair_for_each_prompter_turn_in_any_row_order():
    table = [
        ("q", None, "prompter", None, False), ("a", "q", "assistant", 0, False), ("b", "q", "assistant", 1, False),
        ("c", "q", "assistant", 2, False), ("d", "q", "assistant", 3, True), ("r", "b", "prompter", None, False),
        ("e", "r", "assistant", 1, False), ("f", "r", "assistant", 0, False), ("s", "d", "prompter", None, False),
    ]  # fmt: skip
    names = ("message_id", "parent_id", "role", "rank", "deleted")
    rows = [dict(zip(names, row, strict=True), text=row[0]) for row in table]
    del rows[0]["parent_id"]  # as in OpenAssistant's own export
    for result in map(prepared, (rows, rows[::-1])):
        assert result.train == [chat_pair("q", "a", "c"), chat_pair([user("q"), assistant("b"), user("r")], "f", "e")]
        assert sorted(result.reasons) == ["deleted", "orphan"]


def test_columns_where_and_join_cover_other_layouts():
    texts = tiny.write_rows(
        "texts.jsonl", [{"id": i, "post": {"title": f"Q{i}"}, "x": "good", "y": "bad"} for i in (1, 2)]
    )
    write_csv("votes.csv", [["id", "lang", "pick"], [1, "en", "x"], [2, "fi", "y"]])
    options = {
        "join": {"path": texts, "key": "id"},
        "where": "lang == 'en'",
        "vote_values": {"first": "x", "second": "y"},
    }
    result = prepared(
        "votes.csv", columns={"prompt": "post.title", "completions": ["x", "y"], "votes": "pick"}, **options
    )
    assert (result.train, result.reasons) == ([pair("Q1", "good", "bad")], ["filtered"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([SIDES | {"score1": 1, "score2": 2, "winner": "a"}], "fit the formats scored and votes. Name one"),
        ([PLAIN | {"completions": ["a", "b"], "scores": [0, 1]}], "preference and ranking. Name one"),
        ([SIDES | {"winner": i % 2} for i in range(10)], "0 may be a tie or a completion"),
        ([SIDES | {"winner": "maybe"}], "'maybe', which names no side"),
        ([SIDES | {"score1": "1,234", "score2": 2}], "decimals or thousands"),
        ([{"prompt": "Q", "Response A": "a", "Response B": "b", "Which?": "A"}], "only its prompt is recognised"),
        ([{"context": "C", "chosen": "It is a", "rejected": "It is b"}], "If `context` is it"),
        ([{"prompt": "Q", "completion": "a"}, PLAIN], "row 1 gives sft; .*row 2 gives pairs"),
        ([{"prompt": "Q", "completion": "a", "feedback": ""}], "should be true or false"),
        ([{"prompt": "", "response": text, "score": len(text)} for text in ("a", "bb")], "cells are merged"),
        ([{"data": {"prompt": "Q", "answer": "a"}, "annotations": [annotation(choices=["Yes"])]}], "may not say"),
        ([{"data": SIDES, "annotations": [annotation(ranker={"_": ["x"], "best": ["y"]})]}], "several buckets"),
        ([{"data": SIDES, "annotations": [annotation(choices=["Answer 1", "Answer 2"])]}], "1 tie"),
        ([{"foo": 1}], "has the columns foo"),
    ],
)
def test_what_is_ambiguous_is_asked_about_and_nothing_is_written(rows, message):
    with pytest.raises(UserError, match=message):
        prepared(rows)
    assert not list(Path().glob("*prepared*"))


def test_where_reads_a_table_s_numbers_and_truth_values():
    table = [[f"q{i}", "a", "b", *cells] for i, cells in enumerate([(10, "TRUE"), (9, "FALSE"), (2, "1")])]
    write_csv("a.csv", [["prompt", "chosen", "rejected", "Quality", "approved"], *table])
    for where, kept in {"quality > `5`": "q0 q1", "approved": "q0 q2", "approved == 'FALSE'": "q1"}.items():
        assert [row["prompt"] for row in prepared("a.csv", where=where).train] == kept.split()
    for where, message in {
        "quality > '5'": "as text",
        "aproved != 'x'": "Did you mean `approved`",
        "a >": "JMES",
    }.items():
        with pytest.raises(UserError, match=message):
            prepared("a.csv", where=where)


def test_a_tsv_file_without_quoting_keeps_its_quotes_or_is_refused():
    Path("a.tsv").write_text('prompt\tchosen\trejected\nq\t"Hi" he said\t5"\nr\ta\tb\n')
    assert prepared("a.tsv").train == [pair("q", '"Hi" he said', '5"'), pair("r", "a", "b")]
    Path("a.tsv").write_text('prompt\tchosen\trejected\nq\ta\t"No\nr\tb\t5"\n')
    with pytest.raises(UserError, match="line 2: a quote joins lines"):
        prepared("a.tsv")


HEADER = ["prompt", "answer_a", "answer_b", "score_a", "score_b"]
BODY = [["Why; really?", "a\u2028b, c\nd", "é", "2.5", "2.25"], ["null", "NA", "007", "-1", "0.5"]]


def workbook(table):
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    book.save("a.xlsx")
    return "a.xlsx"


def zipped():
    Path("a.csv.gz").write_bytes(gzip.compress(Path(write_csv("a.csv", [HEADER, *BODY])).read_bytes()))
    return "a.csv.gz"


def typed():
    Path("a.csv").write_text("\n".join([", ".join(HEADER), *(", ".join(f'"{cell}"' for cell in row) for row in BODY)]))
    return "a.csv"


WITH_COMMAS = [[*row[:3], *(cell.replace(".", ",") for cell in row[3:])] for row in BODY]
SAVED = {
    "clean": lambda: write_csv("a.csv", [HEADER, *BODY], lineterminator="\n"),
    "mark and CRLF": lambda: write_csv("a.csv", [HEADER, *BODY], "utf-8-sig"),
    "semicolons": lambda: write_csv("a.csv", [HEADER, *WITH_COMMAS], delimiter=";"),
    "decimal commas": lambda: write_csv("a.tsv", [HEADER, *WITH_COMMAS], delimiter="\t"),
    "header": lambda: write_csv("a.CSV", [[f" {name.replace('_', ' ').title()} " for name in HEADER], *BODY]),
    "blank rows": lambda: write_csv("a.csv", [[], HEADER, [""] * 5, BODY[0], [], BODY[1], []]),
    "title": lambda: write_csv("a.csv", [["Ratings, week 3", "", "", "", ""], [], HEADER, *BODY], delimiter=";"),
    "workbook": lambda: workbook([["Ratings"], [], HEADER, *([*row[:3], *map(float, row[3:])] for row in BODY)]),
    "gzip": zipped,
    "wide title": lambda: write_csv("a.csv", [["Export of May 3", "2024", "by", "team", "A"], HEADER, *BODY]),
    "typed": typed,
    "thousands": lambda: write_csv(
        "a.csv", [HEADER, [*BODY[0][:3], "1.000,5", "999"], [*BODY[1][:3], "2", "1 000"]], delimiter=";"
    ),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(save):
    assert prepared(save()).train == [pair("Why; really?", "a\u2028b, c\nd", "é"), pair("null", "007", "NA")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,chosen,rejected\né,b,c".encode("cp1252"), "not UTF-8"),
        ("a.csv", "prompt,chosen,rejected\na,b,c".encode("utf-16"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(json.dumps(PLAIN).encode())[:-9], "not a whole gzip"),
        ("a.xlsx", b"prompt", "not a whole xlsx"),
        ("a.jsonl", b'{"text": "' + b"a" * (17 << 20) + b'"}', "line 1: a row may have 16 MB"),
        ("a.csv", b"text\n" + b"a" * (17 << 20), "line 2: a row may have 16 MB"),
        ("a.jsonl", b'{"text": ' + b"[" * 64 + b"]" * 64 + b"}", "line 1: a row may nest 64"),
        ("a.yaml", b"prepare: " + b"[" * 64 + b"]" * 64, "may nest 64"),
        (
            "a.yaml",
            b"".join(b"a%d: &a%d [%s]\n" % (i, i, b"*a%d," % (i - 1) * 9 if i else b"x") for i in range(9)),
            "1 MB",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_and_oversized_files_are_refused_with_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepared(name)
