"""The command line: streams, exit codes, and what it does not import."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import alignkit
from tests.support import runs, tiny


def test_train_then_generate_and_score(cli, recipe):
    code, stdout, stderr = cli("train", runs.write_recipe("r.yaml", recipe), "train.max_steps=2")
    assert (code, json.loads(stdout)["steps"]) == (0, 2)
    assert "tokens/s" in stderr and "left" in stderr

    decoder = ["decoder.name=sample", "decoder.max_new_tokens=4"]
    assert cli("generate", "run", "--prompts", "pairs.jsonl", "--out", "new/out.jsonl", *decoder)[:2] == (0, "")
    written = [json.loads(line) for line in Path("new/out.jsonl").read_bytes().splitlines()]
    assert written == alignkit.generate("run", "pairs.jsonl", decoder)

    code, stdout, _ = cli("score", "run", "--data", "pairs.jsonl")
    assert [json.loads(line) for line in stdout.splitlines()] == alignkit.score("run", "pairs.jsonl")


def test_check_shows_lengths_drops_and_trained_tokens(cli, recipe, no_weights, monkeypatch):
    monkeypatch.setattr("alignkit.api.train.checking.SAMPLE_ROWS", 2)
    rows = [{"prompt": "[red]", "chosen": " cat", "rejected": answer} for answer in (" dog", " dog", " cat", " dog")]
    code, stdout, _ = cli(
        "check", runs.write_recipe("r.yaml", recipe), f"data.train={tiny.write_rows('a.jsonl', rows)}"
    )
    assert code == 0
    for expected in (
        "4 rows, of which a sample of 2",
        "1 identical_answers",
        "a.jsonl, line 3",
        "<s>[red]",
        "⟦ cat</s>⟧",
    ):
        assert expected in stdout
    assert ["completion", "2", "2", "2", "2"] in [line.split() for line in stdout.splitlines()]


def test_a_mistake_exits_with_2_and_no_traceback(cli, recipe):
    code, stdout, stderr = cli("train", runs.write_recipe("r.yaml", recipe), "train.sed=1")
    assert (code, stdout, stderr) == (2, "", "error: r.yaml: train.sed: unknown key. Did you mean `seed`?\n")


def test_a_model_that_cannot_be_had_exits_with_2(recipe):
    command = [sys.executable, "-m", "alignkit", "train", runs.write_recipe("r.yaml", recipe), "model.name=no/model"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 2
    assert "no/model: no such local folder, and the Hub did not give it" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("kind", "name"),
    [("methods", "kto"), ("decoders", "sample"), ("metrics", "preference_accuracy"), ("recipes", "gpu/dpo")],
)
def test_list(kind, name, cli):
    entries = json.loads(cli("list", kind, "--json")[1])
    assert entries == alignkit.list(kind)
    assert name in [entry["name"] for entry in entries] and all(entry["description"] for entry in entries)
    assert name in cli("list", kind)[1]


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["train", "demo", "train.sed=1"], ["train", "demo", "method=dop"], ["data", "audit", "a.jsonl"]],
)
def test_help_common_mistakes_and_data_import_nothing_slow(arguments):
    tiny.write_rows("a.jsonl", tiny.pairs(2))
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "alignkit", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers", "datasets"}
