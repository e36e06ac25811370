"""A run never goes on with other tokens than it began on, unless the user says so."""

import json
from pathlib import Path

import pytest

import alignkit
from alignkit import UserError
from alignkit.config.source import Source
from alignkit.data.first_release import first_changed_row
from alignkit.data.rendering.renderer import Renderer
from alignkit.data.selection import Selector
from alignkit.data.sources import DatasetReader
from alignkit.methods import METHODS
from tests.support import runs, templates
from tests.support.tiny import assistant, user

EXCHANGE = [user("red"), assistant("cat")]
CALL = {"name": "tide", "arguments": {"port": "Oban"}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide height"}}]


def calling(call):
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}


def said(speaker, text):
    return {"from": speaker, "value": text}


#: Each outcome was seen by tokenising the row with release 0.1.0 and with this one.
ROWS = [
    ("qwen2_5", {"messages": EXCHANGE * 2}, False),
    ("qwen3", {"messages": EXCHANGE * 2}, False),
    ("glm4moe", {"messages": EXCHANGE * 2}, False),
    ("qwen2_5", {"prompt": "red", "completion": " cat"}, False),
    ("qwen2_5", {"system": "a", "instruction": "red", "output": "cat"}, False),
    ("qwen2_5", {"messages": [user("red"), calling(CALL)], "tools": TOOLS}, False),
    ("qwen2_5", {"conversations": [said("human", "red"), said("function_call", json.dumps(CALL))]}, False),
    ("qwen2_5", {"messages": [user("red"), assistant("a <|im_end|>") | {"weight": 1}]}, False),
    ("qwen2_5", {"messages": [user("red"), calling(CALL | {"arguments": '{"port": "Oban"}'})]}, True),
    ("qwen2_5", {"messages": [user("red"), assistant("dog") | {"weight": 0}, *EXCHANGE]}, True),
    ("qwen2_5", {"messages": [{"role": "developer", "content": "a"}, *EXCHANGE]}, True),
    ("qwen2_5", {"messages": EXCHANGE, "system": "a"}, True),
    ("qwen2_5", {"messages": [*EXCHANGE, user("blue")], "chosen": "a", "rejected": "b"}, True),
    ("qwen2_5", {"prompt": EXCHANGE, "completion": " runs"}, True),
    ("qwen2_5", {"text": "<|im_start|>user\nred<|im_end|>\n"}, True),
    ("qwen2_5", {"question": "red", "answer": "cat", "label": "N"}, True),
    ("qwen3", {"conversations": [user("red"), assistant("cat") | {"reasoning_content": "a"}]}, True),
    ("qwen3", {"messages": EXCHANGE * 2, "chat_template_kwargs": {"enable_thinking": False}}, True),
    ("qwen3_thinking_2507", {"messages": EXCHANGE}, True),
    ("phi3", {"messages": EXCHANGE}, True),
]

SYSTEM = {"role": "system", "content": "SYS"}
CALLS = {"role": "assistant", "content": "", "tool_calls": [{"id": name, "function": CALL} for name in "ab"]}
REPLIES = [{"role": "tool", "content": name, "tool_call_id": name} for name in "ab"]
TITLED = {"role": "tool", "content": [{"type": "text", "title": "T", "text": "a"}]}
SCORED = {"responses": ["a", "b"], "scores": [1, 0]}
#: Rows of which release 0.1.0 read other turns, and their neighbours of which it read the same.
ROWS += [
    ("qwen2_5", {"instruction": "red", "prompt": "blue", "output": "cat"}, False),
    ("qwen2_5", {"system": "SYS", "prompt": "SYS red", "completion": " cat"}, False),
    ("qwen2_5", {"system": "SYS", "prompt": "SYS red"} | SCORED, True),
    ("qwen2_5", {"system": "SYS", "prompt": "red"} | SCORED, False),
    ("qwen2_5", {"system_prompt": "SYS", "instruction": "red", "output": "cat"}, True),
    ("qwen2_5", {"system": "SYS", "conversations": [SYSTEM, *EXCHANGE]}, True),
    ("qwen2_5", {"system": "SYS", "conversations": EXCHANGE}, False),
    ("qwen2_5", {"prompt": [SYSTEM, user("red")], "completion": EXCHANGE}, True),
    ("qwen2_5", {"prompt": [SYSTEM], "completion": EXCHANGE}, False),
    ("qwen2_5", {"prompt": [user("red")], "completion": EXCHANGE}, False),
    ("qwen2_5", {"messages": [user("red"), CALLS, *REPLIES, assistant("cat")]}, False),
    ("qwen2_5", {"messages": [user("red"), CALLS, *REPLIES[::-1], assistant("cat")]}, True),
    ("qwen2_5", {"messages": [user("red"), calling(CALL), TITLED, assistant("cat")]}, True),
    ("qwen2_5", {"conversations": [user("red"), said("function_call", '{"name": "f", "kwargs": {"a": 1}}')]}, True),
]


@pytest.mark.parametrize(("template", "row", "has_changed"), ROWS)
def test_rows_that_the_first_release_tokenised_otherwise_are_found(template, row, has_changed):
    selector = Selector(Renderer(templates.tokenizer(template)), METHODS["sft"]().rows, 1024)
    changed = first_changed_row([DatasetReader(Source(path=[row]), "train")], selector)
    assert changed == ("the given rows, row 1" if has_changed else None)


@pytest.mark.parametrize("release", ["first", "later"])
def test_changed_tokens_stop_a_resume_until_they_are_allowed(release, recipe, caplog):
    rows = [json.loads(line) | {"system": "a"} for line in Path("pairs.jsonl").read_text().splitlines()]
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe["train"]["save_steps"] = 1
    with runs.stopped_after(2):
        alignkit.train(recipe)
    record = json.loads(Path("run/run.json").read_text()) | {"tokens": "other"}
    if release == "first":
        del record["tokens"]
    Path("run/run.json").write_text(json.dumps(record))

    before = runs.snapshot("run/checkpoints")
    with pytest.raises(UserError, match=r"(?s)began on other tokens.*data\.allow_changed_tokens=true"):
        alignkit.train(recipe)
    assert runs.snapshot("run/checkpoints") == before
    with runs.stopped_after(3):
        alignkit.train(recipe, ["data.allow_changed_tokens=true"])
    assert "The remaining steps are trained on the new ones" in caplog.text
    assert alignkit.train(recipe)["tokens_changed"] is True
