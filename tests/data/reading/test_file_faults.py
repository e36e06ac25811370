"""Tables as spreadsheets save them, and files that are past a limit."""

import gzip
import json
import tracemalloc
from datetime import date, datetime, time
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from alignkit import UserError
from alignkit.data.formats.columns import read_label
from alignkit.data.reading import json_files
from alignkit.data.reading.files import read_file
from tests.support.preparing import pair, prepared, write_csv

PAIR = ["prompt", "chosen", "rejected"]
SCORED = ["prompt", "response", "score"]
SHEET = "xl/worksheets/sheet1.xml"


def rows_of(name):
    return [row for _, row in read_file(Path(name))]


def workbook(table, formats=None, merged=()):
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    for coordinate, code in (formats or {}).items():
        book.active[coordinate].number_format = code
    for cells in merged:
        book.active.merge_cells(cells)
    book.save("a.xlsx")
    return "a.xlsx"


def with_sheet_edited(name, old, new):
    with ZipFile(name) as source, ZipFile("edited.xlsx", "w", ZIP_DEFLATED) as edited:
        assert old in source.read(SHEET)
        for part in source.namelist():
            content = source.read(part)
            edited.writestr(part, content.replace(old, new) if part == SHEET else content)
    return "edited.xlsx"


# Numbers and labels


@pytest.mark.parametrize(
    ("column", "options", "delimiter", "other"),
    [("score", {}, ";", "900"), ("Punkte", {"rename": {"Punkte": "score"}}, ";", "900"), ("score", {}, "\t", "900,5")],
)
def test_a_point_that_may_mark_thousands_is_refused_and_the_advice_works(column, options, delimiter, other):
    def best_answer(score):
        table = [["prompt", "response", column], ["Hi", "a", score], ["Hi", "b", other]]
        return prepared(write_csv("a.csv", table, delimiter=delimiter), **options).train[0]["chosen"]

    with pytest.raises(UserError, match=r"line 2: .* is 1\.250, .* Write 1250 for thousands, or 1\.2500 for decimals"):
        best_answer("1.250")
    assert (best_answer("1250"), best_answer("1.2500")) == ("a", "b")


def test_a_workbook_whose_scores_are_text_has_the_same_doubt():
    with pytest.raises(UserError, match=r"row 2: `score` is 1\.250, where the point may mark thousands"):
        rows_of(workbook([SCORED, ["Hi", "a", "1.250"], ["Hi", "b", "900,5"]]))


def test_a_point_marks_decimals_where_another_score_shows_it():
    table = [SCORED, ["Hi", "1.000", "1.250"], ["Hi", "b", "2.5"]]
    assert prepared(write_csv("a.csv", table, delimiter=";")).train == [pair("Hi", "b", "1.000")]


def test_percentages_are_scores_and_can_be_filtered():
    table = [SCORED, ["Hi", "a", "90%"], ["Hi", "b", "12,5 %"], ["Hi", "c", "5%"]]
    (row,) = prepared(write_csv("a.csv", table, delimiter=";"), output="rankings", where="score > `0.1`").train
    assert (row["completions"], row["scores"]) == (["a", "b"], [0.9, 0.125])


@pytest.mark.parametrize(
    "labels",
    ["Y N", "t f", "Correct Incorrect", "accepted rejected", "PASS FAIL", "WAHR FALSCH", "ИСТИНА ЛОЖЬ", "👍🏽 👎🏽"],
)
def test_usual_spellings_of_labels(labels):
    good, bad = labels.split()
    table = [["question", "answer", "label"], ["France?", "Paris", good], ["Spain?", "Lisbon", bad]]
    assert [row["label"] for row in prepared(write_csv("a.csv", table)).train] == [True, False]


def test_a_word_that_is_no_verdict_is_no_label():
    assert [read_label(word) for word in ("maybe", "neutral", "right", "2", "")] == [None] * 5


# Workbooks


def test_a_merged_cell_counts_for_all_its_rows():
    table = [["Ratings"], PAIR, ["Hi", "a", "no"], [None, "b"], ["Bye", "c"], [None, "d", "e"]]
    result = prepared(workbook(table, merged=["A1:C1", "A3:A4", "C3:C5", "A5:A900"]))
    assert result.train == [pair(*row.split()) for row in ("Hi a no", "Hi b no", "Bye c no", "Bye d e")]


def test_a_cell_gives_the_text_that_it_shows(caplog):
    accounting = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
    cases = [
        (0.5, "0%", "50%"),
        (-0.12345, "0.0%", "-12.3%"),
        (2134, "00000", "02134"),
        (4.5, '"$"0.00', "$4.50"),
        (2.675, "0.00", "2.68"),
        (0.5, "#.0#", ".5"),
        (1234567.5, "#,##0", "1,234,568"),
        (3, "#,##0.00\\ [$€-407]", "3.00 €"),
        (-5, "0;[Red](0)", "(5)"),
        (-1200, accounting, "$(1,200.00)"),
        (0, accounting, "$-"),
        (99960, "0.00E+00", "1.00E+05"),
        (12, 'General" kg"', "12 kg"),
        (0.1 + 0.7, "General", "0.8"),
        (True, "General", "TRUE"),
        (date(1969, 7, 20), "yyyy-mm-dd", "1969-07-20"),
        (date(1969, 7, 20), "[$-409]dddd, mmmm d, yyyy;@", "Sunday, July 20, 1969"),
        (datetime(2024, 3, 1, 9, 5, 7), "dd.mm.yy hh:mm:ss", "01.03.24 09:05:07"),
        (time(13, 0), "h:mm AM/PM", "1:00 PM"),
        ("Line1_x000D_\nLine2 a_x0041_", "General", "Line1\nLine2 a_x0041_"),
    ]
    table = [["prompt", "completion"], *([f"Case {index}", case[0]] for index, case in enumerate(cases))]
    formats = {f"B{number}": case[1] for number, case in enumerate(cases, start=2)}
    assert [row["completion"] for row in prepared(workbook(table, formats)).train] == [case[2] for case in cases]
    assert caplog.messages == []


def test_a_score_keeps_the_digits_that_its_format_hides():
    table = [SCORED, ["Hi", "a", 1250.4], ["Hi", "b", 1250.1], ["Hi", "c", 0.5]]
    name = workbook(table, {"C2": "#,##0", "C3": "#,##0", "C4": '"$"0.00'})
    assert prepared(name, output="rankings", where="score > `1`").train[0]["scores"] == [1250.4, 1250.1]


@pytest.mark.parametrize(
    ("value", "code", "read_as", "problem"),
    [
        ("#N/A", "General", "", "it shows the error #N/A"),
        ("=A2&A2", "General", "", "its formula has no saved value"),
        (0.5, "# ?/?", 0.5, "its format `# ?/?` is not applied"),
        (date(2024, 2, 1), "mm-dd-yy", "2024-02-01", "its format `mm-dd-yy` is not applied"),
    ],
)
def test_a_cell_that_cannot_be_read_as_shown_is_named_once(caplog, value, code, read_as, problem):
    name = workbook([PAIR, ["Hi", value, "b"]], {"B2": code})
    assert rows_of(name) == rows_of(name) == [pair("Hi", read_as, "b")]
    (warning,) = caplog.messages
    assert "a.xlsx, sheet Sheet, cell B2" in warning and problem in warning


@pytest.mark.parametrize(("saved", "read_as"), [(b"2", 2), (b"0", "")], ids=["calculated", "XlsxWriter's placeholder"])
def test_a_formula_gives_its_saved_value(saved, read_as):
    name = with_sheet_edited(workbook([PAIR, ["Hi", 77, "b"]]), b"<v>77</v>", b"<f>1+1</f><v>%s</v>" % saved)
    assert rows_of(name) == [pair("Hi", read_as, "b")]


# Limits


@pytest.mark.parametrize(
    ("name", "start", "repeated", "message"),
    [
        ("a.csv.gz", b"prompt\n", b"a", "line 2: a row may have 16 MB"),
        ("a.csv.gz", b"prompt,chosen\n", b'"' + b"a" * 1021 + b'\n",', "line 2: a row may have 16 MB"),
        ("a.jsonl.gz", b"", b"\n", "a run of blank lines"),
        ("a.json.gz", b'[{"prompt": "a"}, {"prompt": "', b"a", "row 2: a row may have 16 MB"),
        ("a.json.gz", b'[{"prompt": "a"}', b" ", "a run of white space"),
        ("a.json.gz", b"[", b"[", "row 1: a row may nest 64"),
    ],
    ids=["line", "cells", "blank lines", "array", "space", "depth"],
)
def test_a_file_that_unpacks_to_a_gigabyte_is_refused_in_little_memory(monkeypatch, name, start, repeated, message):
    monkeypatch.setattr("alignkit.data.reading.lines.MAX_BLANK_LINES", 1000)  # tracing a million lines takes seconds
    megabyte = gzip.compress(repeated * ((1 << 20) // len(repeated)))
    Path(name).write_bytes(gzip.compress(start) + megabyte * 1024)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            rows_of(name)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 << 20


@pytest.mark.parametrize(
    ("old", "new", "times", "message"),
    [
        (b"<sheetData>", b" ", 20 << 20, "unpacks to 20 MB"),
        (b'<row r="2">', b"<c/>", 20_000, "16,384 columns at most"),
        (b"<sheetData>", b'<row r="2000000000"/>', 1, "1,048,576 rows"),
    ],
)
def test_an_inflated_workbook_is_refused(old, new, times, message):
    name = with_sheet_edited(workbook([PAIR, ["Hi", "a", "b"]]), old, old + new * times)
    with pytest.raises(UserError, match=message):
        rows_of(name)


def test_an_inflated_parquet_file_is_refused_by_its_stated_sizes():
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a" * (65 << 20)]}), "a.parquet", compression="zstd")
    with pytest.raises(UserError, match="from row 1: a row may have 16 MB"):
        rows_of("a.parquet")


@pytest.mark.parametrize("chunk", [1, 7, 1 << 16])
def test_a_streamed_array_gives_the_rows_and_the_errors_of_the_standard_parser(monkeypatch, chunk):
    monkeypatch.setattr(json_files, "CHUNK_CHARACTERS", chunk)
    rows = [{"prompt": 'é 😀 ], "' * size, "scores": [-1.5e-7, None, True]} for size in range(9)]
    text = json.dumps(rows, indent=1)
    Path("a.json").write_text(text)
    assert rows_of("a.json") == rows
    for broken in (text[:-1], text[:-90], text + " x", text.replace("},", "}", 1), text.replace("true", "yes")):
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(broken)
        Path("a.json").write_text(broken)
        with pytest.raises(UserError, match=f"line {expected.value.lineno}: .* column {expected.value.colno} "):
            rows_of("a.json")
