"""A method that is passed as a class or an instance, and the notebook example."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import alignkit
from alignkit import UserError
from alignkit.core.class_fingerprint import class_fingerprint
from alignkit.extend import PairwiseMethod
from alignkit.methods.preference.dpo import DPO
from tests.support import pages, runs

CELL = """
import torch
from alignkit.extend import Loss, PairwiseMethod, Update, answers, pairs

SCALE = 1.0
calls = []

def logistic(margin):
    return -torch.nn.functional.logsigmoid(SCALE * margin)

class MyDPO(PairwiseMethod):
    beta: float = 0.1

    def updates(self, batch, run):
        calls.append(run.step.index)
        yield Update(run.policy, batch.attach(answers, reference_logp=run.reference.logp(batch)), self.objective)

    def objective(self, model, batch):
        reward = self.beta * (model.score(batch).logp - batch["reference_logp"])
        return {"loss": Loss(logistic(batch.margins(reward)), pairs)}
"""


@pytest.fixture
def run_cell(monkeypatch):
    """Runs code as a notebook does: in a `__main__` that has no file."""

    def run(code):
        main = ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        exec(compile(code, "<cell>", "exec"), vars(main))
        return main

    return run


def test_a_class_from_a_cell_trains_and_resumes_like_the_built_in_method(recipe, run_cell, cli, hub):
    alignkit.train(recipe, {"method.beta": 0.3, "output_dir": "expected"})
    with runs.stopped_after(2):
        alignkit.train(recipe, ["method.beta=0.3", "train.save_steps=1"], method=run_cell(CELL).MyDPO)
    code, _, stderr = cli("train", "run")
    assert code == 2 and "the class MyDPO was passed in Python" in stderr

    cell = run_cell(CELL)
    assert alignkit.train("run", method=cell.MyDPO)["method"] == "MyDPO"
    assert cell.calls == [1, 2]
    runs.assert_same_run("run", "expected")
    assert alignkit.train(recipe, {"method": cell.MyDPO(beta=0.3)})["steps"] == 3 and cell.calls == [1, 2]
    with pytest.raises(UserError, match=r"method\.beta: 0\.3 -> 0\.1"):
        alignkit.train("run", method=cell.MyDPO())
    with pytest.raises(UserError, match="its code has changed"):
        alignkit.train("run", method=run_cell(CELL.replace("SCALE = 1.0", "SCALE = 2.0")).MyDPO)

    assert alignkit.generate("run", ["red"], ["decoder.max_new_tokens=2"])
    assert alignkit.merge("run", out="merged") and alignkit.push("run", "me/own")


def test_a_method_may_stand_wherever_its_name_would(recipe, run_cell):
    own = run_cell(CELL).MyDPO
    del recipe["output_dir"]
    plans = [
        alignkit.check(recipe | {"method": own}).plan,
        alignkit.check(recipe | {"method": {"name": own, "beta": 0.3}}).plan,
        alignkit.check(recipe, {"method.name": own(beta=0.3)}).plan,
        alignkit.check(recipe | {"stages": {"first": {"method": own}}, "output_dir": "runs/MyDPO"})
        .stages["first"]
        .plan,
    ]
    assert all(":MyDPO on" in plan and "into runs/MyDPO" in plan for plan in plans)


def test_an_instance_of_a_built_in_method_is_saved_under_its_name(recipe, cli):
    alignkit.train(recipe, {"train.max_steps": 1}, method=DPO(beta=0.3))
    assert cli("train", "run", "method.name=dpo", "method.beta=0.3")[0] == 0


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("calls = []", "\n\n# a comment\ncalls = [1]", True),
        ("SCALE = 1.0", "SCALE = 1.0\nbeta = 7", True),
        ("SCALE = 1.0", "SCALE = 1.5", False),
        ("logsigmoid", "softplus", False),
        ("self.beta * (", "self.beta / (", False),
        ('"loss"', '"other"', False),
    ],
)
def test_the_fingerprint_of_a_class_follows_what_it_does(run_cell, old, new, is_same):
    original, changed = (class_fingerprint(run_cell(code).MyDPO) for code in (CELL, CELL.replace(old, new)))
    assert (original == changed) == is_same


def test_wrong_methods_are_refused(recipe, run_cell, no_weights):
    with_function = run_cell(CELL.replace("beta: float = 0.1", "beta: object = None")).MyDPO(beta=print)
    with_state = run_cell(CELL.replace("beta: float = 0.1", "_scale: float = 1.0")).MyDPO()
    with_state._scale = 2.0
    for method, message in [
        (lambda batch: batch, "should be a name, or a subclass"),
        (dict, "should be a name, or a subclass"),
        (PairwiseMethod, "must define updates"),
        (with_function, "must be plain values"),
        (with_state, "would lose the private attributes"),
    ]:
        with pytest.raises(UserError, match=message):
            alignkit.train(recipe, method=method)


def test_the_notebook_example_runs_cell_by_cell(hub, llama, run_cell, capsys):
    hub.publish("HuggingFaceTB/SmolLM2-135M-Instruct", llama)
    first, *others = re.split(r"^# %%.*\n", (pages.ROOT / "examples/notebook.py").read_text(), flags=re.MULTILINE)[2:]
    notebook = run_cell(first)
    vars(notebook).update(MAX_STEPS=3, MAX_NEW_TOKENS=4, TARGET_LOSS=100, DATA=pages.ROOT / notebook.DATA)
    for cell in others:
        exec(compile(cell, "<cell>", "exec"), vars(notebook))

    assert (notebook.summary["steps"], notebook.summary["stop_reason"]) == (1, "the loss is below 100")
    assert notebook.history == [runs.metrics("runs/notebook")[0]["loss"]]
    assert notebook.summary["base_model"] == notebook.BASE_MODEL
    assert any(value.any() for name, value in notebook.trained.named_parameters() if "lora_B" in name)
    assert capsys.readouterr().out.count("  after: ") == 2 and Path("runs/notebook/report.html").is_file()
