"""Control characters in users' rows, column names and file names are shown as text."""

import io
import json
from pathlib import Path

import pytest

from alignkit.api.label.voting import ask_person
from alignkit.cli.output import consume
from alignkit.core.escaping import visible
from tests.support import runs, tiny
from tests.support.preparing import pair

ESCAPES = "\x1b]0;title\x07\x9b2J\u202e"
SHOWN = r"\x1b]0;title\x07\x9b2J\u202e"


def is_plain(text):
    return not set(text) & set("\x1b\x07\x9b\u202e")


@pytest.fixture
def output_of(cli):
    def run(*arguments):
        _, stdout, stderr = cli(*map(str, arguments))
        return stdout + stderr

    return run


def test_only_control_characters_change():
    assert visible(f"é 👩\u200d🔬\t\\n\r\n{ESCAPES}\r\ud83d") == f"é 👩\u200d🔬\t\\n\r\n{SHOWN}\\r\\ud83d"


def test_errors_warnings_audits_cards_and_reports(output_of):
    name = tiny.write_rows(f"a{ESCAPES}.jsonl", [pair(ESCAPES, "a", "b")] * 2)
    unknown = tiny.write_rows("b.jsonl", [{ESCAPES: "a"}])
    outputs = {
        "error": output_of("data", "prepare", unknown, "--out", "nothing"),
        "warning": output_of("data", "prepare", name, "--out", "rows", "test_fraction=0"),
        "audit": output_of("data", "audit", name, "--out", "audit"),
        "usage": output_of("schema", name),
        "card": Path("rows/README.md").read_text(encoding="utf-8"),
        "report": Path("audit/report.html").read_text(encoding="utf-8"),
    }
    assert [key for key, text in outputs.items() if not is_plain(text) or r"\x1b" not in text] == []
    assert json.loads(Path("rows/train.jsonl").read_text(encoding="utf-8"))["prompt"] == ESCAPES


def test_check(output_of, recipe):
    rows = tiny.write_rows("rows.jsonl", [pair(f"hi {ESCAPES}", "a", "b")])
    output = output_of(
        "check", runs.write_recipe(Path("recipe.yaml"), recipe), f"data.train={rows}", "train.global_batch_size=1"
    )
    assert is_plain(output) and r"\x1b]0;title\x07" in output


def test_printed_rows_keep_their_value(capsys):
    row = {ESCAPES: f"é\x7f\ud83d {ESCAPES}"}
    consume(iter([row]), to_stdout=True)
    printed = capsys.readouterr().out
    assert is_plain(printed) and "\x7f" not in printed and json.loads(printed) == row


def test_results_are_utf8_in_any_locale(cli, monkeypatch):
    rows = tiny.write_rows("rows.jsonl", [pair("Café?", "a", "b")] * 2)
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True))
        cli("data", "audit", str(rows))
    assert "Café?".encode() in stdout.buffer.getvalue()


def test_votes(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("q\n"))
    list(ask_person([{"prompt": ESCAPES, "completions": ["a", ESCAPES]}], total=1))
    assert capsys.readouterr().err.count(SHOWN) == 2
