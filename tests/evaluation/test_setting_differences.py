from pathlib import Path

import alignkit
from alignkit.evaluation.setting_differences import as_rows, differences_of_files, find_differences
from alignkit.evaluation.tables import as_markdown


def test_only_what_differs_is_found():
    first = {
        "method": {"name": "dpo", "beta": 0.1, "label_smoothing": 0.0},
        "model": {"name": "base", "lora": {"r": 8}},
        "data": {"train": [{"path": "a.jsonl", "fraction": 1.0}], "chat_template_kwargs": {}},
        "train": {"seed": 0},
        "output_dir": "first",
    }
    second = {
        "method": {"name": "simpo", "beta": 2.0, "gamma": 0.5},
        "model": {"name": "base", "lora": None},
        "data": {"train": [{"path": "a.jsonl", "fraction": 0.5}], "chat_template_kwargs": {"enable_thinking": False}},
        "train": {"seed": 0, "weight_decay": 0.0, "warmup_steps": 5},  # the first was stored without these keys
        "output_dir": "second",
    }
    assert as_rows(find_differences({"a": first, "b": second})) == [
        ["", "a", "b"],
        ["method.name", "dpo", "simpo"],
        ["method.beta", "0.1", "2.0"],
        ["model.lora", "set", "null"],
        ["data.train.fraction", "1.0", "0.5"],
        ["data.chat_template_kwargs.enable_thinking", "null", "false"],
        ["train.warmup_steps", "0", "5"],
    ]
    assert find_differences({"a": first, "b": first | {"output_dir": "copy"}}) == {}
    assert find_differences({}) == {}


def test_long_texts_are_cut_to_where_they_differ():
    recipes = {word: {"model": {"chat_template": "x" * 500 + word + "y" * 500}} for word in ("left", "right")}
    texts = find_differences(recipes)["model.chat_template"]
    assert all(word in text and len(text) <= 82 for word, text in texts.items())


def test_a_damaged_recipe_is_left_out():
    texts = {"a": "train: {seed: 1}", "b": "train: {seed: 2}", "c": "train: [", "d": ""}
    assert differences_of_files(texts) == {"train.seed": {"a": "1", "b": "2"}}


def test_a_report_and_an_evaluation_show_them_as_text(recipe):
    for name, beta in (("low", 0.125), ("high", 0.75)):
        note = {"data.chat_template_kwargs.note": f"<b>{name}"}
        alignkit.train(recipe, {"method.beta": beta, "train.max_steps": 1, "output_dir": name, **note})
    result = alignkit.eval(["low", "high"], recipe["data"]["train"], ["metrics=perplexity"], out="compared")
    assert result["setting_differences"]["method.beta"] == {"low": "0.125", "high": "0.75"}
    assert "method.beta" in as_markdown(result)
    for page in (alignkit.report(["low", "high"]), Path("compared/report.html")):
        assert "<th>low</th><td>0.125</td><td>&lt;b&gt;low</td>" in page.read_text()
    assert "Settings that differ" not in Path("low/report.html").read_text()
