import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignkit import UserError
from alignkit.config.grid import Grid
from alignkit.config.recipes import read_recipe

RECIPE = {"method": {"name": "dpo", "beta": 0.3}, "model": {"name": "org/base"}, "output_dir": "run"}


def points(*overrides):
    return Grid(overrides).points(RECIPE)


def test_each_point_is_the_recipe_that_train_reads_from_the_same_overrides():
    grid = points("method=[dpo,simpo]", "method.beta=2", "train.learning_rate=[1e-5, 2e-4]")
    typed = product(["method=dpo", "method=simpo"], ["train.learning_rate=1e-5", "train.learning_rate=2e-4"])
    assert [point.recipe for point in grid] == [read_recipe(RECIPE, [a, "method.beta=2", b]) for a, b in typed]
    assert grid[0].name == "method-dpo_learning_rate-1e-05"
    assert grid[3].settings == {"method": "simpo", "train.learning_rate": 2e-4}


def test_the_outer_list_always_holds_the_values_to_try():
    key = "model.lora.target_modules"
    grid = points(f"{key}=[[q_proj,v_proj],all-linear]", "eval.metrics=[[length,loop_rate]]")
    assert [point.recipe["model"]["lora"]["target_modules"] for point in grid] == [["q_proj", "v_proj"], "all-linear"]
    assert [point.recipe["eval"]["metrics"] for point in grid] == [["length", "loop_rate"]] * 2
    assert [point.name for point in grid] == ["target_modules-q_proj+v_proj", "target_modules-all-linear"]


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        (["model.name=[org/small,org/large]"], ["model-small", "model-large"]),
        (["model.name=[one/base,two/base]"], ["model-one-base", "model-two-base"]),
        (["model.lora=[null,{r: 4}]"], ["lora-null", "lora-r-4"]),
        (["method.beta=[0.1]"], ["beta-0.1"]),
        (["a.train.seed=[1]", "b.train.seed=[2]"], ["a.train.seed-1_b.train.seed-2"]),
    ],
)
def test_names_are_readable(overrides, names):
    assert [point.name for point in points(*overrides)] == names


@given(st.lists(st.text(max_size=200), min_size=1, max_size=3, unique=True))
def test_any_text_gives_a_plain_folder_name(values):
    for point in Grid({"method.note": values}).points(RECIPE):
        assert re.fullmatch(r"note[\w.+-]{0,116}", point.name, re.ASCII)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method.beta=0.05,0.1"], r"nothing to sweep.*'method.beta=\[0.05,0.1\]'"),
        (["method.beta=[0.05,", "0.1]"], "Put it in quotes"),
        (["method.beta=[]"], "no values to try"),
        (["method.beta=[1e-1,0.10]"], "give the same recipe"),
        (["method.beta=[1,2]", "method=[dpo,simpo]"], "before the keys inside it"),
        (["method.beta=[1,2]", "method.beta=3"], "given twice"),
        (["method.beta=[1,2]", "eval.metrics=[length,kl]"], "double its brackets"),
        (["hub.repo_id=[me/a,me/b]"], "does not change what is trained"),
        (["method.beta=[1,2]", "output_dir=x"], "--out"),
        ([f"method.key{index}=[1,2,3,4,5,6,7,8,9,10]" for index in range(12)], "1,000,000,000,000 runs"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        points(*overrides)
