"""Seeded fuzzing of the readers, and failures from outside. Each ends in a result or a message."""

import errno
import json
import os
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import alignkit
from alignkit import UserError
from alignkit.config.pipelines import unfold
from alignkit.config.recipes import read_recipe
from alignkit.config.schema import Recipe
from alignkit.config.source import Source
from alignkit.data.formats.parsing import COLUMNS, parse_row
from alignkit.data.sources import DatasetReader
from alignkit.engine.learner import Learner
from alignkit.evaluation.constraints import Constraints
from tests.api.recipes.test_starting import AXOLOTL, FACTORY, HANDBOOK
from tests.support import runs

fuzzed = settings(max_examples=300, suppress_health_check=list(HealthCheck))
ATOMS = st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=6)


def values(*words):
    """JSON values whose keys and texts are mostly ones that mean something."""
    word = st.sampled_from(words)
    return st.recursive(
        ATOMS | word, lambda v: st.lists(v, max_size=3) | st.dictionaries(word, v, max_size=4), max_leaves=8
    )


RECIPE = ("method", "model", "data", "train", "eval", "name", "path", "lora", "stages", "extends", "reward", "decoder")
RECIPE += ("source", "label", "prepare", "repeat", "format", "dpo", "stage:a", "a", "0", "output_dir", "seed")
ROW = ("prompt", "chosen", "rejected", "completion", "completions", "scores", "label", "messages", "text", "role")
ROW += ("content", "user", "assistant", "conversations", "from", "value", "instruction", "output", "tools", "winner")


@fuzzed
@given(st.dictionaries(st.sampled_from(RECIPE), values(*RECIPE), max_size=3), st.text("ad.=[]{}:01 '", max_size=10))
def test_recipes(changes, override):
    Path("r.yaml").write_text(
        yaml.safe_dump({"method": "dpo", "model": {"name": "a/b"}, "data": {"train": "a"}} | changes)
    )
    for overrides in ([], [f"data.{override}"]):
        with suppress(UserError):
            recipe = read_recipe("r.yaml", overrides)
            assert unfold(recipe) if "stages" in recipe else Recipe.parse(recipe).model.name


@fuzzed
@given(st.dictionaries(st.sampled_from(ROW), values(*ROW), min_size=1, max_size=4))
def test_rows(row):
    with suppress(UserError):
        for _, converted in DatasetReader(Source(path=[row]), "train"):
            assert parse_row(converted, list(COLUMNS)).format in COLUMNS


@fuzzed
@given(values("not", "cat", "a cat", "[", '["a"]', "\\", "\u0301", "\u00a8"), st.text(max_size=12))
def test_constraints(value, text):
    with suppress(UserError):
        (constraints := Constraints.of({"constraints": value})).require_consistent()
        assert len(constraints.met(text)) == len(constraints.clauses)


@fuzzed
@given(st.sampled_from([HANDBOOK, FACTORY, AXOLOTL]), st.data())
def test_other_toolkits_configs(text, data):
    config = yaml.safe_load(text.format(model="a/b"))
    config[data.draw(st.sampled_from(sorted(config)))] = data.draw(values("path", "dpo", "all", "grpo", "a/b"))
    Path("dpo.yaml").write_text(yaml.safe_dump(config))
    with suppress(UserError):
        assert Recipe.parse({"output_dir": "-"} | yaml.safe_load(alignkit.import_recipe("dpo.yaml")))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
def test_a_full_disk_or_a_read_only_folder_ends_with_a_message_and_loses_nothing(code, cli, recipe):
    recipe["train"]["save_steps"] = 1
    with runs.stopped_after(2):
        alignkit.train(recipe)
    commands = [
        ("train", runs.write_recipe("r.yaml", recipe)),
        (
            "generate",
            recipe["model"]["name"],
            "--prompts",
            "pairs.jsonl",
            "--out",
            "o.jsonl",
            "decoder.max_new_tokens=2",
        ),
        ("data", "prepare", "pairs.jsonl", "--out", "prepared"),
    ]
    for command in commands:
        with patch("os.fsync", side_effect=OSError(code, os.strerror(code))):
            status, _, stderr = cli(*command)
        assert status == 2 and os.strerror(code) in stderr
        assert cli(*command)[0] == 0
    alignkit.train(recipe, ["output_dir=whole"])
    runs.assert_same_run("run", "whole")


def test_ctrl_c_ends_without_a_traceback(cli, recipe):
    with patch.object(Learner, "learn", side_effect=KeyboardInterrupt):
        status, _, stderr = cli("train", runs.write_recipe("r.yaml", recipe))
    assert status == 130 and "Traceback" not in stderr
    assert cli("train", "r.yaml")[0] == 0


def test_a_models_own_record_cannot_name_code(llama, recipe):
    Path("trap.py").write_text("open('sprung', 'w')")
    alignkit.train(recipe, {"method": "mdlm", "data.max_length": 32})
    record = Path("run/adapter/diffusion.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"method": "trap.py:Trap"}))
    with pytest.raises(UserError, match="damaged"):
        alignkit.generate("run", ["red"])
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class Own: pass", "must derive from"),
        ("from alignkit.extend import Method\nclass Own(Method): pass", "must define rows, updates"),
        ("import nothing_like_it", r"importing .*own\.py raised ModuleNotFoundError"),
    ],
)
def test_a_faulty_method_of_ones_own_is_named(code, message, recipe, no_weights):
    Path("own.py").write_text(code)
    with pytest.raises(UserError, match=message):
        alignkit.check(recipe, ["method=own.py:Own"])


def test_a_missing_extra_gives_its_install_command():
    with (
        patch("alignkit.core.errors.find_spec", return_value=None),
        pytest.raises(UserError, match=r"alignkit\[retrieval\]"),
    ):
        alignkit.index("docs", out="index")
