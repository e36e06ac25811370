"""Work that release 0.1.0 left unfinished goes on to the result that the release reached."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import alignkit
from alignkit import UserError
from tests.recorded.comparing import assert_close
from tests.support import runs

RELEASED = Path(__file__).parent / "released"


@pytest.fixture(autouse=True)
def stored(tmp_path, isolated):
    shutil.copytree(RELEASED / "v1_runs", tmp_path, dirs_exist_ok=True)
    shutil.copytree(RELEASED / "v1/model", tmp_path / "model")


def stored_tensors(folder):
    paths = [path for path in Path(folder).rglob("*.safetensors") if "checkpoints" not in path.parts]
    return {str(path.relative_to(folder)): load_file(path) for path in paths}


def mark_first_step(run):
    """Leave a mark in the log that survives a resume, but not a fresh start, which would give the same numbers."""
    first, *others = runs.metrics(run)
    lines = [first | {"mark": 1}, *others]
    Path(run, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def assert_resumed_to_the_stored_result(name):
    lines = runs.metrics(f"stopped/{name}")
    assert lines[0].pop("mark", None) == 1, "the run started again"
    assert_close(lines, runs.metrics(f"finished/{name}"))
    actual, expected = stored_tensors(f"stopped/{name}"), stored_tensors(f"finished/{name}")
    assert expected
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["ppo_head", "ppo_adapter", "ppo_value_model", "seqgan", "scratchgan"])
def test_a_stopped_run_resumes_to_the_stored_result(name):
    mark_first_step(f"stopped/{name}")
    alignkit.train(f"{name}.yaml", {"output_dir": f"stopped/{name}"})
    assert_resumed_to_the_stored_result(name)


def test_a_stopped_pipeline_keeps_its_finished_stages_and_resumes_the_last():
    before = runs.snapshot("stopped/pipeline/sft") | runs.snapshot("stopped/pipeline/rm")
    mark_first_step("stopped/pipeline/ppo")
    alignkit.train("pipeline.yaml", {"output_dir": "stopped/pipeline"})
    assert_resumed_to_the_stored_result("pipeline/ppo")
    assert {path: path.read_bytes() for path in before} == before


def test_a_run_with_a_marked_turn_resumes_only_once_changed_tokens_are_allowed():
    overrides = {"output_dir": "stopped/marked_turn"}
    mark_first_step("stopped/marked_turn")
    before = runs.snapshot("stopped/marked_turn/checkpoints")
    with pytest.raises(UserError, match=r"data\.allow_changed_tokens=true"):
        alignkit.train("marked_turn.yaml", overrides)
    assert runs.snapshot("stopped/marked_turn/checkpoints") == before

    summary = alignkit.train("marked_turn.yaml", overrides | {"data.allow_changed_tokens": True})
    assert summary["tokens_changed"] is True
    # The marked row came before the checkpoint, so the remaining steps are the release's.
    assert_resumed_to_the_stored_result("marked_turn")


def test_a_stopped_evaluation_reuses_its_generations_and_gives_the_stored_figures():
    kept = runs.snapshot("stopped/evaluation/generations")
    assert kept
    result = alignkit.eval(**yaml.safe_load(Path("evaluation.yaml").read_text()), out="stopped/evaluation")
    assert runs.snapshot("stopped/evaluation/generations") == kept

    expected = json.loads(Path("finished/evaluation/eval.json").read_text())
    assert_close(figures(result), figures(expected))


def figures(evaluation):
    return {name: system["figures"] for name, system in evaluation["systems"].items()}
