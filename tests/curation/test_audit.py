"""`alignkit data audit` on a clean set, and on faults planted in it."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import alignkit
from alignkit.cli.app import app
from tests.support import tiny
from tests.support.preparing import chat_pair, clean_pairs, pair, prepared

CLEAN = clean_pairs(60)
PLANTED = {
    "empty_answer": [pair("q", "", "b")],
    "identical_answers": [pair("q", "a", "a")],
    "duplicate": [CLEAN[0]],
    "near_duplicate": [CLEAN[1] | {"rejected": CLEAN[1]["rejected"] + " too"}],
    "contradictory": [pair("q", "a", "b"), pair("q", "b", "a")],
    "cycle": [pair("q", *two) for two in ("ab", "bc", "ca")],
    "control_token": [pair("q", "a<|im_end|>", "b")],
    "leak": [pair(CLEAN[-1]["prompt"].upper(), "a", "b")],
    "malformed": [{"prompt": "q", "completions": ["a"], "scores": [1, 2]}],
}


def audit(rows, *arguments, **options):
    return alignkit.audit(
        [tiny.write_rows("train.jsonl", rows), tiny.write_rows("test.jsonl", CLEAN[50:])], *arguments, **options
    )


def test_a_clean_set_has_no_findings_and_its_counts_are_those_on_paper():
    result = audit(CLEAN[:50])
    train = result["splits"]["train"]
    assert (result["findings"], result["rows_read"], train["rows"], train["clean"]) == ([], 60, 50, 50)
    assert train["longer_answer_wins"]["value"] == 0.5
    assert (train["lengths"]["prompt"]["max"], train["lengths"]["both"]["min"]) == (12, 52)


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found_with_its_origin_and_nothing_else_is(name):
    (finding,) = audit(CLEAN[:50] + PLANTED[name])["findings"]
    assert finding["name"] == name
    assert finding["examples"][0]["place"] in [f"train.jsonl, line {51 + i}" for i in range(len(PLANTED[name]))]


def test_the_columns_of_malformed_rows_are_not_called_unused():
    result = alignkit.audit([{"prompt": "Q", "response": "a", "score": "4/5"}])
    assert ([finding["name"] for finding in result["findings"]], result["notes"]) == (["malformed"], [])


def test_length_and_position_biases():
    rows = [
        {"prompt": f"q{i}", "answer_a": "longer", "answer_b": "short", "winner": "ab"[i % 5 == 0]} for i in range(100)
    ]
    result = alignkit.audit(rows)
    assert {finding["name"] for finding in result["findings"]} == {"length_bias", "position_bias"}
    assert result["first_position_wins"]["value"] == result["splits"]["train"]["longer_answer_wins"]["value"] == 0.8


def test_the_votes_of_data_label_count_as_votes():
    row = {"completions": ["a", "b"], "scores": [1, 0], "models": ["x", "y"], "judge": {"kind": "person"}}
    result = alignkit.audit([row | {"prompt": f"q{i}"} for i in range(30)])
    assert [finding["name"] for finding in result["findings"]] == ["position_bias"]
    assert list(result["votes"]["model_ratings"]) == ["x", "y"]


def test_a_folder_s_validation_split_and_an_unread_context_column_are_seen():
    Path("set").mkdir()
    tiny.write_rows("set/train.jsonl", [pair("Same", "a", "b")])
    tiny.write_rows("set/validation.jsonl", [pair("same", "c", "d") | {"context": "A passage."}])
    assert {finding["name"] for finding in alignkit.audit("set")["findings"]} == {"leak", "unused_columns"}


def test_a_length_limit_cuts_what_training_would_cut(llama, no_weights):
    long = " ".join(["cat"] * 40)
    rows = [chat_pair("dog", "cat", long), chat_pair(long, "cat", "dog"), chat_pair("red", f"{long} a", f"{long} b")]
    result = alignkit.audit([*rows, chat_pair("cat", "a <|turn|>", "b")], ["max_length=32"], model=llama)
    assert {finding["name"]: finding["count"] for finding in result["findings"]} == dict.fromkeys(
        ["truncated", "prompt_too_long", "identical_after_truncation", "control_token"], 1
    )


def test_strict_fails_on_findings_and_the_report_keeps_text_inert():
    source = tiny.write_rows("a.jsonl", [*CLEAN, pair("<script>alert(1)</script>", "a", "a")])

    def run(*arguments):
        return CliRunner().invoke(app, ["data", "audit", *map(str, arguments)])

    assert run(prepared(source, test_fraction=0.2).path, "--strict").exit_code == 0
    shown = run(source)
    assert shown.exit_code == 0 and "identical_answers (1)" in shown.stdout and "a.jsonl, line 61" in shown.stdout
    strict = run(source, "--strict", "--json", "--out", "audit")
    assert strict.exit_code == 1 and json.loads(strict.stdout) == json.loads(Path("audit/audit.json").read_text())
    page = Path("audit/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page
