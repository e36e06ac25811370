"""Lists and mappings in a table's cell, as JSON and as pandas saves them."""

import csv
import json

import pandas
import pytest
from datasets import Dataset

from alignkit.core.errors import UserError
from alignkit.data.reading.cells import MAX_NESTING, holds_conversation, structured

CALL = {"type": "function", "function": {"name": "add", "arguments": {"terms": [1, 2], "exact": True}}}
ROW = {
    "messages": [
        {"role": "user", "content": 'It\'s "1 + 2"\n\\ array([None]) {é} ... \x1b'},
        {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
    ],
    "completions": ["a", "b's", "c d"],
    "scores": [1.0, -2.5, 1e-9],
    "history": [["q", "a"], ["r", "b"]],
}


@pytest.mark.parametrize(
    "save",
    [
        lambda path: pandas.DataFrame([ROW]).to_csv(path, index=False),
        lambda path: pandas.DataFrame([ROW]).map(json.dumps).to_csv(path, index=False),
        lambda path: Dataset.from_list([ROW]).to_pandas().to_csv(path, index=False),
        lambda path: Dataset.from_list([ROW]).to_csv(path),
    ],
    ids=["python", "json", "numpy", "datasets"],
)
def test_lists_that_pandas_saved_are_read_back(tmp_path, save):
    save(tmp_path / "rows.csv")
    with (tmp_path / "rows.csv").open(encoding="utf-8", newline="") as file:
        (row,) = csv.DictReader(file)
    assert {name: structured(row, name, list) for name in ROW} == ROW
    assert [name for name in ROW if holds_conversation(row[name])] == ["messages"]


def test_numpy_scalars_tuples_and_fillers():
    cell = "{'a': np.float64(0.5), 'b': ('x', np.True_), 'c': None, 'd': array([], dtype='<U1')}"
    assert structured({"cell": cell}, "cell", dict) == {"a": 0.5, "b": ["x", True], "d": []}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[{"name": "Al", "content": "Hi", "role": "user"}]', True),
        ("[{'value': 'Hi', 'from': 'human'}]", True),
        ('{"content": "Hi", "role": "Assistant"}', True),
        ('[{"role": "user", "content": "cut of', True),
        ('{"from": "Paris", "value": 3}', False),
        ('[{"role": "engineer", "name": "Al"}]', False),
        ('{"role": "user", "id": 7}', False),
        ('{"role": "user", "content": "Hi"} is a message. What is its role?', False),
        ("[1, 2]", False),
        ("Hi", False),
    ],
)
def test_a_conversation_is_told_from_an_answer_that_is_json(text, expected):
    assert holds_conversation(text) is expected


@pytest.mark.parametrize("quote", ["'", '"'])
@pytest.mark.parametrize("depth", [MAX_NESTING - 1, 600, 100_000])
def test_a_deep_cell_is_refused(quote, depth):
    cell = "[{'role': 'user', 'content': 'a', 'x': ".replace("'", quote) + "[" * depth + "]" * depth + "}]"
    assert holds_conversation(cell)
    with pytest.raises(UserError, match="`prompt` may nest 64 levels at most"):
        structured({"prompt": cell}, "prompt", list)


@pytest.mark.parametrize("cell", ["['a'", "['a']]", "[{'a' 'b'}]", "[print(1)]", "{'a': 1}", "[1 2 ... 9]", "text"])
def test_what_is_no_whole_list_is_refused(cell):
    with pytest.raises(UserError, match=r"`scores` (should be a JSON array|has `\.\.\.`)"):
        structured({"scores": cell}, "scores", list)
