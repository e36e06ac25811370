"""Sources, readers, the cache of tokens, and the order of rows."""

import csv
import json
from pathlib import Path

import pyarrow
import pytest
from datasets import Dataset
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from alignkit import UserError
from alignkit.config.source import Source
from alignkit.data import tokenised
from alignkit.data.rendering.renderer import Renderer
from alignkit.data.selection import Selector
from alignkit.data.sources import DatasetReader
from alignkit.data.step_batches import StepBatches
from alignkit.methods import METHODS
from tests.support import tiny

SELECTOR = Selector(Renderer(tiny.tokenizer()), METHODS["dpo"]().rows, 64)


def opened(path, **options):
    return DatasetReader(Source(path=path, **options), "train")


def rows_of(path, **options):
    return [row for _, row in opened(path, **options)]


def tokens(*sources, selector=SELECTOR, processes=1):
    return tokenised.tokenise(sources, selector, processes)


def content(data):
    return [(group.prompt, group.answers) for group in data]


def write_table(path, rows, **options):
    with Path(path).open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)


@pytest.mark.parametrize("chat", [True, False])
def test_every_container_gives_the_same_tokens(chat):
    rows = tiny.pairs(5, chat=chat)
    expected = content(tokens(opened(tiny.write_rows("a.jsonl", rows))))
    Path("a.json").write_text(json.dumps(rows, indent=1))
    Path("windows.jsonl").write_text("\ufeff" + Path("a.jsonl").read_text().replace("\n", "\r\n\r\n"), newline="")
    Dataset.from_list(rows).to_json("lines.json")
    Dataset.from_list(rows).to_parquet("a.parquet")
    write_table("a.csv", rows, encoding="utf-8-sig")
    write_table("a.tsv", rows, delimiter="\t")
    assert len(expected) == 5
    for path in ("a.json", "lines.json", "windows.jsonl", "a.parquet", "a.csv", "a.tsv", rows, Dataset.from_list(rows)):
        assert content(tokens(opened(path))) == expected


def test_sources_mix_and_globs_and_folders_expand():
    plain, chat = tiny.pairs(2, chat=False), tiny.pairs(3)
    Path("set").mkdir()
    tiny.write_rows("set/train.jsonl", plain)
    tiny.write_rows("set/test.jsonl", chat)
    assert rows_of("set") == plain and rows_of("set", split="test") == chat
    assert rows_of("set/*.jsonl") == chat + plain
    assert len(tokens(opened("set"), opened(Dataset.from_list(chat)))) == 5


def test_a_hub_id_goes_to_datasets_with_subset_split_and_revision(monkeypatch):
    calls = []
    monkeypatch.setattr("datasets.load_dataset", lambda *a, **k: calls.append((a, k)) or Dataset.from_list([{"x": 1}]))
    assert list(opened("owner/set", name="en", split="train_prefs", revision="v2")) == [("owner/set, row 1", {"x": 1})]
    assert calls == [(("owner/set", "en"), {"split": "train_prefs", "revision": "v2", "data_files": None})]


def test_fraction_max_rows_and_rename():
    rows = [{"q": i, "prompt": "old"} for i in range(10)]
    assert rows_of(rows, fraction=0.5, max_rows=3, rename={"q": "prompt"}) == [{"prompt": i} for i in (0, 2, 4)]


def test_arrow_does_not_give_one_tool_call_the_arguments_of_another():
    rows = [{"messages": [{"role": "assistant", "tool_calls": [{"arguments": {key: 1}}]}]} for key in "ab"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "calls.parquet")
    assert rows_of("calls.parquet") == rows


def test_text_stays_as_typed():
    Path("a.csv").write_text("prompt,chosen,rejected\nq,null,NA\nq,007,\nq,007,1.50\n")
    tiny.write_rows("a.jsonl", [{"prompt": "q", "chosen": True, "rejected": "a\u2028b"}])
    data = tokens(opened("a.csv"), opened("a.jsonl"))
    texts = [SELECTOR.renderer.tokenizer.decode(answer.tokens[:-1]) for group in data for answer in group.answers]
    assert texts == ["null", "NA", "007", "1.50", "true", "a\u2028b"]
    assert data.tally.examples == {"empty_answer": ["a.csv, line 3"]}


GOOD = '{"prompt": "a", "chosen": "b", "rejected": "c"}\n'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", GOOD + GOOD[:20], r"a\.jsonl, line 2: invalid or cut-off JSON"),
        ("a.jsonl", GOOD + '\n{"prompt": "a", "choosen": "b"}', r"line 3: has the columns prompt, choosen.*rename"),
        ("a.jsonl", "[1]", r"line 1: a row is an object"),
        ("a.jsonl", '{"chosen": [{"from": "gpt"}], "rejected": []}', r"line 1: .* needs `role` and `content`"),
        (
            "a.jsonl",
            '{"chosen": [{"role": "narrator", "content": ""}], "rejected": []}',
            r"line 1: .*unknown role 'narrator'",
        ),
        ("a.jsonl", '{"prompt": "a", "completions": ["b", "c"], "scores": [1]}', r"line 1: `scores` should be 2"),
        ("a.jsonl", '{"chosen": "\\ud83d", "rejected": "c"}', r"line 1: `chosen` holds half of a surrogate"),
        ("a.jsonl", "[" * 100_000, r"line 1: "),
        ("a.json", "[\n" + GOOD + ",\n{", r"a\.json, line 4: invalid"),
        ("a.csv", "prompt,chosen,rejected\na,b,c,d\n", r"a\.csv, line 2: 4 cells"),
        ("a.csv", 'prompt,chosen,rejected\na,b,"c\n', r"a\.csv, line 2: unexpected end"),
        ("a.parquet", "PAR1", r"a\.parquet: not a whole Parquet file"),
        ("a.docx", "", r"a\.docx: cannot tell the format"),
        ("a.jsonl", GOOD.encode("utf-16"), r"a\.jsonl: this is not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files_are_named_with_the_row(name, text, message):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(UserError, match=message):
        tokens(opened(name))
    assert not list(Path("cache/data").glob("*/"))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "a", "b c", "[]", "user", "assistant", "tool"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "tool_calls"]), inner)
    ),
    max_leaves=6,
)
turns = st.lists(
    st.builds(dict, role=st.sampled_from(["user", "assistant", "tool"]), content=st.text("ab ", max_size=3)), max_size=4
)
COLUMNS = ["prompt", "chosen", "rejected", "completion", "completions", "scores", "label", "messages", "text", "tools"]


@settings(max_examples=400, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(COLUMNS), json_values | turns, min_size=2), st.sampled_from(list(METHODS)))
def test_any_row_is_kept_dropped_or_refused_clearly(row, method):
    selector = Selector(SELECTOR.renderer, METHODS[method]().rows, 24, cut_prompts=True)
    try:
        group, (_, reason, _) = tokenised.select(selector, ("here", row, None))
    except UserError as error:
        assert str(error).startswith("here: ")
        return
    assert (group is None) == (reason is not None)
    if group:
        assert group.prompt and all(answer.scored for answer in group.answers)
        assert max(map(len, [group.prompt, *group.sequences])) <= 24


def test_processes_give_the_same_rows_and_errors(monkeypatch):
    monkeypatch.setattr(tokenised, "CHUNK_ROWS", 4)
    rows = tiny.pairs(50)
    rows[7]["rejected"] = rows[7]["chosen"]
    serial = tokens(opened(rows))
    monkeypatch.setenv("ALIGNKIT_CACHE", "other")
    parallel = tokens(opened(rows), processes=2)
    assert list(parallel) == list(serial) and parallel.tally == serial.tally
    assert serial.tally.read == 50 == len(serial) + serial.tally.dropped["identical_answers"]
    with pytest.raises(UserError, match="row 51: has the columns x"):
        tokens(opened([*rows, {"x": 1}]), processes=2)


def test_tokens_are_cached_by_content_and_memory_mapped(monkeypatch):
    path = tiny.write_rows("a.jsonl", tiny.pairs(300))
    first = tokens(opened(path))
    with monkeypatch.context() as patch:
        patch.setattr(tokenised, "_build", None)
        before = pyarrow.total_allocated_bytes()
        again = tokens(opened(path))
        assert pyarrow.total_allocated_bytes() - before < 1000
    assert list(again) == list(first)
    tiny.write_rows(path, tiny.pairs(300, seed=1))
    assert content(tokens(opened(path))) != content(first)
    other_template = Selector(Renderer(tiny.tokenizer("a" + tiny.TEMPLATE)), SELECTOR.needs, 64)
    assert tokens(opened(path), selector=other_template)[0] != tokens(opened(path))[0]


def test_each_epoch_visits_every_row_once_and_keeps_a_prompts_rows_together():
    rows = [row | {"prompt": f"q{i % 5}"} for i, row in enumerate(tiny.pairs(20, chat=False))]
    rounds = StepBatches(tokens(opened(rows)), 8, seed=0)
    first, second = ([group for i in range(start, start + 3) for group in rounds[i].groups] for start in (0, 3))
    assert [len(rounds[i]) for i in range(3)] == [8, 8, 4]
    assert first != second
    for epoch in (first, second):
        assert len({group.origin for group in epoch}) == 20
        assert all(len({group.prompt for group in epoch[i : i + 4]}) == 1 for i in range(0, 20, 4))


def test_data_with_few_prompts_is_not_trained_one_prompt_at_a_time():
    rows = [row | {"prompt": f"q{i % 2}"} for i, row in enumerate(tiny.pairs(64, chat=False))]
    assert all(
        len({g.prompt for g in batch.groups}) == 2 for batch in StepBatches(tokens(opened(rows)), 16, 0).one_epoch()
    )
