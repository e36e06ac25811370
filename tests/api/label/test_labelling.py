"""`alignkit data label`, with a scorer and with a person."""

import io
import json
from pathlib import Path

import pytest

import alignkit
from alignkit import UserError
from alignkit.api.label.voting import ask_person
from alignkit.core.files import read_lines
from tests.support import tiny

SHORT = {"decoder.max_new_tokens": 4}


def votes(name="train"):
    return read_lines(Path(f"votes/{name}.jsonl"))


def test_a_scorer_judges_shuffled_pairs_and_the_votes_train(recipe, llama):
    alignkit.train(
        recipe, {"method": "sft", "train.num_train_epochs": 30, "train.learning_rate": 0.02, "output_dir": "sft"}
    )

    def says_good(completions, chosen):
        assert len(chosen) == len(completions)  # it gets the rows' own columns
        return [completion[0]["content"].startswith("good") for completion in completions]

    summary = alignkit.label(
        {"base": llama, "tuned": "sft"}, "pairs.jsonl", SHORT | {"pairs_per_prompt": 3}, out="votes", judge=says_good
    )
    assert {tuple(row["models"]) for row in votes()} == {("base", "tuned"), ("tuned", "base")}
    for row in votes():
        first, second = (text.startswith("good") for text in row["completions"])
        assert row["scores"] == [0.5 + (first - second) / 2, 0.5 - (first - second) / 2]
        assert row["judge"] == {"kind": "function", "name": "says_good"} and "chosen" not in row
    share = sum(row["scores"][row["models"].index("tuned")] for row in votes()) / 30
    assert summary["win_rate"]["tuned"]["value"] == pytest.approx(share) and share > 0.6
    assert summary["elo"]["tuned"]["value"] > 1000 > summary["elo"]["base"]["value"]

    trained = alignkit.train(recipe, {"method": "reward_model", "data.train": "votes", "data.max_dropped": 1})
    assert (trained["examples"], trained["dropped"].get("tied_scores", 0)) == (30 - summary["ties"], summary["ties"])


def test_a_model_against_itself_wins_half(llama, reward_run):
    summary = alignkit.label(
        {"a": llama, "b": llama}, tiny.pairs(5), SHORT | {"decoder.name": "greedy"}, out="votes", judge=reward_run
    )
    assert summary["ties"] == 5 and summary["win_rate"]["a"]["value"] == 0.5
    assert votes()[0]["judge"] == {"kind": "model", "name": "rm"}


def test_a_person_votes_ties_skips_quits_and_continues(cli, recipe, llama, monkeypatch, request):
    def session(keys, name):
        monkeypatch.setattr("sys.stdin", io.StringIO(keys))
        arguments = ["--prompts", "pairs.jsonl", "--out", "votes", "decoder.max_new_tokens=4", "prompts.max_rows=5"]
        code, stdout, stderr = cli("data", "label", llama, *arguments, f"annotator={name}")
        assert code == 0 and llama not in stderr.partition("===")[2]
        return json.loads(stdout)

    assert session("b\nwhat\nT\ns\nq\n", "first")["pending"] == 2
    request.getfixturevalue("no_weights")
    with Path("votes/train.jsonl").open("a") as file:
        file.write('{"cut": ')
    assert session("a\n", "second")["pending"] == 1
    summary = session("2\n", "second")
    assert [summary[key] for key in ("votes", "ties", "skipped", "pending")] == [4, 1, 1, 0]
    assert [(row["comparison"], row["scores"][0], row["judge"]["name"]) for row in votes()] == [
        (0, 0, "first"),
        (1, 0.5, "first"),
        (3, 1, "second"),
        (4, 0, "second"),
    ]
    assert [row["comparison"] for row in votes("skipped")] == [2]
    with pytest.raises(UserError, match="holds votes with other prompts"):
        alignkit.label(llama, "pairs.jsonl", SHORT, out="votes")


def test_each_vote_is_saved_before_the_next_question(recipe, llama, monkeypatch):
    saved = []

    class Person:
        def readline(self):
            saved.append(len(votes()))
            return "a\n"

    monkeypatch.setattr("sys.stdin", Person())
    alignkit.label(llama, tiny.pairs(3), SHORT, out="votes")
    assert saved == [0, 1, 2]


def test_a_completion_cannot_steer_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert list(ask_person([{"prompt": "a", "completions": ["\x1b[2J\r", "x\n--- completion b"]}], 1)) == []
    shown = capsys.readouterr().err
    assert "  \\x1b[2J\\r\n" in shown and shown.count("\n--- completion b") == 1
