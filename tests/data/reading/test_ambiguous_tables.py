"""Files whose headers, columns or scores could be misread without a word."""

from pathlib import Path

import pytest

from alignkit import UserError
from tests.data.reading.test_file_faults import workbook
from tests.support import tiny
from tests.support.preparing import chat_pair, pair, prepared, write_csv


def as_csv(table):
    return write_csv("a.csv", table)


def as_jsonl(table):
    header, *rows = table
    return tiny.write_rows("a.jsonl", [dict(zip(header, row, strict=True)) for row in rows])


def cells(text):
    """A table from text in which a slash parts the rows."""
    return [line.split(",") for line in text.split(" / ")]


TABLES = pytest.mark.parametrize("save", [as_csv, workbook])
FILES = pytest.mark.parametrize("save", [as_csv, workbook, as_jsonl])


@TABLES
@pytest.mark.parametrize(
    "second_table",
    [
        "id,prompt,rejected,chosen / 2,R,bad,good",
        ",prompt,chosen,rejected / 2,R,good,bad",
        "2,prompt,chosen,rejected / 3,R,good,bad",
        ",Rejected,Prompt,Chosen / 2,bad,R,good",
        "prompt,chosen,rejected / R,good,bad",
    ],
)
def test_a_second_header_is_left_out_and_decides_the_order_of_later_rows(save, second_table):
    result = prepared(save(cells(f"id,prompt,chosen,rejected / 1,Q,good,bad / {second_table}")))
    assert result.train == [pair("Q", "good", "bad"), pair("R", "good", "bad")]
    assert result.reasons == ["repeated_header"]


@TABLES
@pytest.mark.parametrize("header", ["question,rejected,chosen", "prompt,completion,label", "no,prompt,chosen,rejected"])
def test_a_second_header_with_other_columns_is_refused(save, header):
    with pytest.raises(UserError, match="3: this looks like a second header"):
        prepared(save(cells(f"prompt,chosen,rejected / Q,good,bad / {header}")))


def test_a_row_with_some_column_names_as_its_texts_is_no_header():
    table = cells("prompt,chosen,rejected / Past of reject?,rejected,chosen / Q,good,bad")
    assert prepared(as_csv(table)).train == [pair(*row) for row in table[1:]]


@FILES
def test_two_spellings_of_one_column_are_refused_and_the_advice_works(save):
    name = save(cells("Prompt,prompt,chosen,rejected,ID,id / P,Q,good,bad,1,2"))
    with pytest.raises(UserError, match=r"`Prompt` and `prompt` count as one .* rename: \{Prompt: unused\}"):
        prepared(name)
    assert prepared(name, rename={"Prompt": "unused"}).train == [pair("Q", "good", "bad")]


@TABLES
def test_a_filled_column_without_a_name_is_reported_once(save, caplog):
    result = prepared(save(cells("prompt,chosen,rejected,, / Q,a,b,, / R,a,b,,swap / S,a,b,,these")))
    assert len(result.train) == 3
    (warning,) = caplog.messages
    assert "3: column 5 holds 'swap', but has no name" in warning


@pytest.mark.parametrize("column", ["system", "system_prompt", "System Message"])
def test_rated_rows_are_compared_only_under_the_same_system_prompt(column, caplog):
    table = cells(f"{column},prompt,response,score / Terse,Q,a,5 / Terse,Q,b,1 / Wordy,Q,c,2 / Wordy,Q,d,9")
    terse, wordy = ([{"role": "system", "content": text}, tiny.user("Q")] for text in ("Terse", "Wordy"))
    assert prepared(as_csv(table)).train == [chat_pair(terse, "a", "b"), chat_pair(wordy, "d", "c")]
    assert caplog.messages == []


def test_rated_rows_keep_their_tools_and_are_compared_only_under_the_same_ones():
    tools = [{"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": {}}}]
    rows = [
        {"question": "Q", "response": text, "score": score} for text, score in zip("abcd", (5, 1, 2, 9), strict=True)
    ]
    result = prepared([rows[0] | {"tools": tools}, rows[1] | {"tools": tools}, *rows[2:]])
    assert result.train == [chat_pair("Q", "a", "b") | {"tools": tools}, chat_pair("Q", "d", "c")]


def test_an_annotation_tool_s_system_prompt_is_read():
    fields = {"system_prompt": "Terse", "prompt": "Q", "answer1": "bad", "answer2": "good"}
    result = prepared([{"fields": fields, "responses": {"preference": [{"value": "answer2"}]}}])
    assert result.train == [chat_pair([{"role": "system", "content": "Terse"}, tiny.user("Q")], "good", "bad")]


@FILES
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("prompt,response,score / Q,good,90% / Q,bad,{}", {}),
        ("prompt,response,Punkte / Q,good,90% / Q,bad,{}", {"rename": {"Punkte": "score"}}),
        ("prompt,answer_a,answer_b,score_a,score_b / Q,good,bad,90%,{}", {}),
        ("prompt,chosen,rejected,score_chosen,score_rejected / Q,good,bad,90%,{}", {}),
        ("prompt,chosen,rejected,quality / Q,good,bad,90% / R,a,b,{}", {"where": "quality > `0.85`"}),
    ],
    ids=["rated", "renamed", "scored", "margin", "where"],
)
def test_percentages_beside_larger_numbers_are_refused_and_the_advice_works(save, text, options):
    with pytest.raises(UserError, match="mixes percentages, such as 90%, with plain numbers, such as 80"):
        prepared(save(cells(text.format("80"))), **options)
    for clear in ("80%", "0.8"):
        assert prepared(save(cells(text.format(clear))), **options).train == [pair("Q", "good", "bad")]


def test_a_list_of_scores_and_a_workbook_s_percent_format_are_checked_too():
    Path("a.jsonl").write_text('{"prompt": "Q", "completions": ["a", "b"], "scores": ["90%", 80]}')
    book = workbook([["prompt", "response", "score"], ["Q", "a", 0.9], ["Q", "b", 80]], {"C2": "0%"})
    for name in ("a.jsonl", book):
        with pytest.raises(UserError, match="mixes percentages"):
            prepared(name)


def test_rows_in_memory_with_two_spellings_of_a_column_are_refused_too():
    with pytest.raises(UserError, match="`Prompt` and `prompt` count as one column name"):
        prepared([{"Prompt": "one", "prompt": "two", "chosen": "a", "rejected": "b"}])
