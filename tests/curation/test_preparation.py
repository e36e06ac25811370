"""`alignkit data prepare`: outputs, cleaning, splits, votes and the folder."""

import json
import random
from pathlib import Path

import choix
import krippendorff
import numpy as np
import pytest
import trl
from datasets import Dataset, load_dataset
from huggingface_hub import DatasetCard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from peft import LoraConfig

import alignkit
from alignkit import UserError
from alignkit.config.recipes import shipped_recipes
from alignkit.evaluation.elo import MEAN, SCALE
from tests.support import runs, tiny
from tests.support.loopback_hub import WRITE_TOKEN
from tests.support.preparing import chat_pair, clean_pairs, lines, pair, prepared

RANKING = {"prompt": "Q", "completions": ["c", "a", "b", "b2"], "scores": [0, 3, 1, 1]}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [pair("Q", "a", "c")]),
        ({"pairs": "all"}, [pair("Q", *two.split()) for two in ("a b", "a b2", "a c", "b c", "b2 c")]),
        ({"pairs": "all", "min_margin": 2}, [pair("Q", "a", other) for other in ("b", "b2", "c")]),
        ({"chat": True}, [chat_pair("Q", "a", "c")]),
        ({"output": "rankings"}, [{"prompt": "Q", "completions": ["a", "b", "b2", "c"], "scores": [3, 1, 1, 0]}]),
        ({"output": "unpaired"}, [{"prompt": "Q", "completion": text, "label": text == "a"} for text in "ac"]),
        ({"output": "sft"}, [{"prompt": "Q", "completion": "a"}]),
        ({"output": "prompts", "keep_columns": "gold"}, [{"prompt": "Q", "gold": 7}]),
    ],
)
def test_outputs(options, expected):
    assert prepared([RANKING | {"gold": 7}], **options).train == expected


def test_each_fault_is_rejected_with_its_origin_and_reason():
    clean = clean_pairs(6)
    faults = [
        ("empty_answer", pair("q", " ", "b")),
        ("empty_prompt", chat_pair(" ", "a", "b")),
        ("identical_answers", pair("q", "a", "a")),
        ("tie", {"prompt": "q", "completions": ["a", "b"], "scores": [2, 2]}),
        ("duplicate", clean[0]),
        ("near_duplicate", clean[1] | {"chosen": clean[1]["chosen"].upper() + " too."}),
        ("contradictory", pair("r", "a", "b")),
        ("contradictory", pair("r", "b", "a")),
        ("evaluation_overlap", pair("Solve: how many LEGS have two cats and one dog? Thanks.", "a", "b")),
        ("malformed", {"prompt": "q", "completions": ["a", "b"], "scores": ["high", 2]}),
    ]
    alike = [clean[2] | {"rejected": clean[3]["chosen"]}, pair("q", "Yes", "yes"), clean[4] | {"prompt": "Another"}]
    benchmark = tiny.write_rows("eval.jsonl", [{"question": "How many legs have two cats and one dog?"}])
    result = prepared(tiny.write_rows("a.jsonl", [*clean, *(row for _, row in faults), *alike]), exclude=benchmark)
    assert result.train == clean + alike
    assert [(row["place"], row["reason"], row["row"]) for row in result.rejected] == [
        (f"a.jsonl, line {line}", *fault) for line, fault in enumerate(faults, start=7)
    ]


def test_near_duplicates_are_those_that_comparing_every_two_rows_finds():
    rng, rows = random.Random(0), clean_pairs(100)
    for row in rows[:]:
        words = row["chosen"].split()
        for place in rng.sample(range(40), rng.choice([1, 1, 4])):
            words[place] = "changed"
        rows.append(row | {"chosen": " ".join(words)})

    def similarity(a, b):
        ours, theirs = ({tuple(w[i : i + 3]) for i in range(len(w) - 2)} for w in (a.split(), b.split()))
        return len(ours & theirs) / len(ours | theirs)

    alike = [b for a, b in zip(rows[:100], rows[100:], strict=True) if similarity(a["chosen"], b["chosen"]) >= 0.8]
    assert 50 < len(alike) < 100 and [row["row"] for row in prepared(rows).rejected] == alike


def test_masking_reaches_every_written_file():
    text = f"Write to ann.lee+x@mail.example.org, with {WRITE_TOKEN}; not to @ann or task-1."
    result = prepared([pair(text, "a", "b"), pair(text, "", "b")], mask=["emails", "keys"])
    assert result.train[0]["prompt"] == "Write to [EMAIL], with [KEY]; not to @ann or task-1."
    assert not [path for path, data in runs.snapshot(result.path).items() if b"ann.lee" in data or b"hf_w" in data]


def test_masking_reaches_into_a_cell_of_json():
    text = "Key:\n{}\tor é{}"
    cell = json.dumps([tiny.user(text.format(WRITE_TOKEN, "jo@example.org")), tiny.assistant("a")])
    (row,) = prepared([{"messages": cell}], mask=["emails", "keys"]).train
    assert row["messages"][0]["content"] == text.format("[KEY]", "[EMAIL]")


def test_several_ratings_of_one_completion_are_pooled():
    marks = {"bad": [5, 2, 2, 2], "good": [1, 5, 5, 5]}
    result = prepared([{"prompt": "Q", "response": text, "score": mark} for text in marks for mark in marks[text]])
    assert (result.train, result.rejected) == ([pair("Q", "good", "bad")], [])
    thumbs = [{"prompt": "Q", "completion": "a", "label": label} for label in (False, True, True)]
    assert prepared(thumbs).train == thumbs[-1:]


@pytest.mark.parametrize(
    ("column", "good", "bad", "advice"), [("score", 5, 1, "score >= `5`"), ("rank", 1, 3, "rank <= `1`")]
)
@pytest.mark.parametrize("poor_completions", [["bad"], ["bad", "as bad"]], ids=["alone", "tied"])
def test_an_sft_target_with_a_low_score_is_reported_and_the_advice_works(
    caplog, column, good, bad, advice, poor_completions
):
    rows = [{"question": "Q", "answer": "good", column: good}]
    rows += [{"question": "R", "answer": text, column: bad} for text in poor_completions]
    source = tiny.write_rows("a.jsonl", rows)
    assert len(prepared(source, output="sft").train) == 2
    (warning,) = caplog.messages
    assert "less than the top score" in warning and "a.jsonl, line 2" in warning and f"where='{advice}'" in warning

    caplog.clear()
    (row,) = prepared(source, output="sft", where=advice).train
    assert (row["completion"], caplog.messages) == ([tiny.assistant("good")], [])


def test_a_margin_applies_to_ready_pairs_with_scores():
    rows = [pair(f"q{low}", "a", "b") | {"score_chosen": 5, "score_rejected": low} for low in (4.9, 2)]
    assert prepared(rows, min_margin=0.5).reasons == ["small_margin"]


def test_splits_that_exist_are_kept():
    rows = clean_pairs(20)
    first = prepared(rows, test_fraction=0.5)
    for sources in (first.path, f"{first.path}/t*.jsonl"):
        again = prepared(sources, test_fraction=None)
        assert (again.train, again.test) == (first.train, first.test)


def test_splits_keep_a_prompt_on_one_side_and_new_rows_move_no_old_one():
    rows = clean_pairs(300)
    again = [pair(row["prompt"].upper() + "?", "yes", "no") for row in rows]
    old, new = prepared(rows[:200], test_fraction=0.25), prepared([*again, *rows[::-1]], test_fraction=0.25)
    assert 30 < len(old.test) < 70
    assert all(row in new.test for row in old.test) and all(row in new.train for row in old.train)
    train, test = ({row["prompt"].lower().strip("?") for row in side} for side in (new.train, new.test))
    assert not train & test
    assert prepared(rows[:200], test_fraction=0.25, seed=1).test != old.test


def test_a_training_prompt_that_is_held_out_in_another_case_is_dropped():
    held_out = tiny.write_rows("held.jsonl", [pair("What is it?", "a", "b")])
    result = prepared([pair("WHAT IS IT?", "c", "d"), pair("Who?", "c", "d")], test_sources=held_out)
    assert (len(result.train), len(result.test), result.reasons) == (1, 1, ["leak"])


texts = st.sampled_from(["", "a", "A", "b", "c", None, True])
ids = st.sampled_from("wxyz")
ANY_FORMAT = st.one_of(
    st.builds(pair, texts, texts, texts),
    st.builds(
        dict, prompt=texts, completions=st.lists(texts, max_size=3), scores=st.lists(st.integers(0, 1), max_size=3)
    ),
    st.builds(dict, prompt=texts, answer_a=texts, answer_b=texts, winner=st.sampled_from(["a", "b", "tie", "?", ""])),
    st.builds(dict, prompt=texts, completion=texts, label=st.sampled_from([True, False, "?"])),
    st.builds(
        dict,
        conversations=st.lists(
            st.fixed_dictionaries({"from": st.sampled_from(["human", "gpt", "?"]), "value": texts}), max_size=3
        ),
    ),
    st.builds(dict, data=texts, annotations=st.lists(texts, max_size=1)),
)
MESSAGE = st.builds(
    dict,
    message_id=ids,
    parent_id=st.none() | ids,
    role=st.sampled_from(["prompter", "assistant"]),
    text=texts,
    rank=st.integers(0, 2),
)
RATED = st.builds(dict, prompt=texts, response=texts, score=st.integers(0, 2) | st.just("?"))


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(
    st.one_of(*(st.lists(rows, min_size=1, max_size=9) for rows in (ANY_FORMAT, MESSAGE, RATED))),
    st.sampled_from(["pairs", "rankings", "unpaired", "sft", "prompts"]),
    st.sampled_from(["all", "best_worst"]),
)
def test_rows_read_are_rows_used_plus_rows_rejected(rows, output, pairs):
    sound = [{"prompt": "sound", "chosen": "yes", "rejected": "no"}]
    result = prepared([tiny.write_rows("a.jsonl", rows), tiny.write_rows("b.jsonl", sound)], output=output, pairs=pairs)
    counts, places = result.manifest["rows"], {row["place"] for row in result.rejected}
    assert counts["read"] == len(rows) + 1 == counts["used"] + len(places)
    assert counts["rejected"] == len(places) == len(result.rejected) == sum(result.manifest["rejected"].values())
    used = [row for line, row in enumerate(rows, start=1) if f"a.jsonl, line {line}" not in places]
    assert (len(result.train) > 1 + (output == "unpaired")) == bool(used)


def test_votes_agree_with_independent_libraries():
    rng, strength = np.random.default_rng(0), np.linspace(-1.5, 1.5, 5)
    rows, wins, table = [], [], []
    for i in range(300):
        a, b = rng.choice(5, 2, replace=False)
        chance = 1 / (1 + np.exp(strength[b] - strength[a]))
        table.append(rng.choice(3, 3, p=[0.8 * chance, 0.8 * (1 - chance), 0.2]))
        for vote in table[-1]:  # one row a vote, shown in either order
            wins += [[(a, b)] * 2, [(b, a)] * 2, [(a, b), (b, a)]][vote]
            first, second = (a, b) if rng.random() < 0.5 else (b, a)
            sides = {"model_a": f"m{first}", "model_b": f"m{second}", "answer_a": f"{first}", "answer_b": f"{second}"}
            rows.append({"prompt": f"q{i}", "winner": [f"m{a}", f"m{b}", "tie"][vote], **sides})
    result = prepared(rows)
    votes, decided = result.manifest["votes"], sum(max(sum(row == 0), sum(row == 1)) > 1 for row in table)
    assert (len(result.train), votes["majorities"]["tie"]) == (decided, 300 - decided)
    ratings = [votes["model_ratings"][f"m{i}"] for i in range(5)]
    assert [r["value"] for r in ratings] == pytest.approx(MEAN + SCALE * choix.ilsr_pairwise(5, wins), abs=1.5)
    assert all(r["low"] < r["value"] < r["high"] < r["low"] + 100 for r in ratings)
    by_completion = {row["completion"]: row["rating"]["value"] for row in lines(result.path / "ratings.jsonl")[:2]}
    assert max(by_completion, key=by_completion.get) == result.train[0]["chosen"]

    rows = [
        {"prompt": f"q{i}", "answer_a": "x", "answer_b": "y", "votes": [["a", "b", "tie"][v] for v in row]}
        for i, row in enumerate(table)
    ]
    alpha = krippendorff.alpha(np.array(table).T, level_of_measurement="nominal")
    assert prepared(rows).manifest["votes"]["krippendorff_alpha"] == pytest.approx(alpha)


def test_the_output_trains_in_trl_unchanged(llama):
    result = prepared([*tiny.pairs(2), *tiny.pairs(2, seed=1, chat=False)])  # Arrow could not load that mix
    settings = trl.DPOConfig("trl", max_steps=2, per_device_train_batch_size=2, use_cpu=True, bf16=False, report_to=[])
    rows = load_dataset(str(result.path), split="train", cache_dir="datasets")
    trainer = trl.DPOTrainer(llama, args=settings, train_dataset=rows, peft_config=LoraConfig(r=2))
    assert len(rows) == 4 and trainer.train().training_loss == pytest.approx(np.log(2), abs=0.01)


def test_an_interrupted_preparation_leaves_nothing_and_a_finished_one_is_never_overwritten(monkeypatch):
    source = tiny.write_rows("a.jsonl", clean_pairs(3))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("alignkit.curation.preparation.data_card", None)  # the last step
        alignkit.prepare(source, out="out")
    assert [path.name for path in Path().iterdir()] == ["a.jsonl"]
    first, before = alignkit.prepare(source, out="out"), runs.snapshot("out")
    assert alignkit.prepare(source, out="out") == first
    for out, message in (("out", "other rows or options"), (".", "holds other files")):
        with pytest.raises(UserError, match=message):
            alignkit.prepare(source, ["seed=1"], out=out)
    assert runs.snapshot("out") == before


def test_the_card_has_hub_metadata_marks_the_unknown_and_keeps_text_inert(tmp_path):
    source = tiny.write_rows(tmp_path / "a.jsonl", clean_pairs(4))
    card = DatasetCard.load(prepared(source, card={"title": "x\n---\n<img src=x> [a](b)"}).path / "README.md")
    assert (card.data.license, card.data.size_categories) == ("unknown", ["n<1K"])
    assert card.data.configs == [{"config_name": "default", "data_files": [{"split": "train", "path": "train.jsonl"}]}]
    assert "**Labelled by:** unknown" in card.text and r"\<img src=x\> \[a\](b)" in card.text
    assert str(tmp_path) not in card.content


def test_a_prepared_folder_is_pushed_without_its_rejected_rows(hub, tmp_path):
    rows = [*clean_pairs(9), pair("confidential", "", "")]
    result = prepared(tiny.write_rows(tmp_path / "a.jsonl", rows), test_fraction=0.5)
    preview = alignkit.push(result.path, "me/set", license="mit", dry_run=True)
    assert not hub.requests
    assert alignkit.push(result.path, "me/set", license="mit")["url"].endswith("/datasets/me/set")
    repo = hub.repos["datasets/me/set"]
    assert (repo.private, repo.commits, {name: len(c) for name, c in repo.files.items()}) == (True, 1, preview["files"])
    assert not [name for name, c in repo.files.items() if b"confidential" in c or str(tmp_path).encode() in c]
    assert DatasetCard(repo.files["README.md"].decode()).data.license == "mit"
    assert load_dataset("me/set", split="test").to_list() == result.test
    alignkit.push(prepared(rows).path, "me/set")
    assert set(repo.files) == {"train.jsonl", "manifest.json", "README.md"}
    with pytest.raises(UserError, match=r"line 1 would publish an access token.*mask=keys"):
        alignkit.push(prepared([pair(WRITE_TOKEN, "a", "b")]).path, "me/set")


def test_a_pipeline_prepares_and_then_trains(recipe):
    shared = {key: recipe[key] for key in ("model", "train", "output_dir")}
    stages = {"rows": {"prepare": {"sources": recipe["data"]["train"], "test_fraction": 0.3}}}
    stages["dpo"] = {"method": "dpo", "data": {"train": "stage:rows", "eval": "stage:rows"}}
    result = alignkit.train(shared | {"stages": stages})["stages"]
    written = result["rows"]["written"]
    assert (result["dpo"]["examples"], result["dpo"]["eval"]["preference_accuracy"]["count"]) == tuple(written.values())
    assert alignkit.check("run").states == {"rows": "finished", "dpo": "finished"}


def message(name, parent, role, rank):
    return {"message_id": name, "parent_id": parent, "role": role, "text": name, "rank": rank, "lang": "en"}


#: Rows after each data set's published schema.
PUBLISHED = {
    "hh_rlhf": [{"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"}],
    "ultrafeedback": [
        {
            "source": "flan",
            "instruction": "Q",
            "models": ["x", "y", "z"],
            "completions": [
                {"response": text, "fine-grained_score": score, "overall_score": 5.0}
                for text, score in (("bad", 1.25), ("good", 4.5), ("fair", 3.0))
            ],
        }
    ],
    "oasst1": [
        message("Q", None, "prompter", None),
        message("bad", "Q", "assistant", 1),
        message("good", "Q", "assistant", 0),
    ],
    "shp": [{"history": "Q", "human_ref_A": "bad", "human_ref_B": "good", "score_A": 2, "score_B": 9, "labels": 0}],
    "helpsteer": [
        {"prompt": "Q", "response": text, "helpfulness": score, "verbosity": 4 - score}
        for text, score in (("bad", 1), ("good", 4))
    ],
    "summarize": [
        {
            "info": {"title": "T", "post": post, "article": None},
            "choice": 1,
            "worker": "w",
            "summaries": [{"text": "bad", "policy": "ref"}, {"text": "good", "policy": "sup1"}],
        }
        for post in ("P", None)
    ],
}


@pytest.mark.parametrize("name", [name.removeprefix("data/") for name in shipped_recipes() if name.startswith("data/")])
def test_shipped_preparations_read_their_published_schemas(name, monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", lambda *a, **k: Dataset.from_list(PUBLISHED[name]))
    expected = pair("T\n\nP\n\nTL;DR:", "good", "bad") if name == "summarize" else chat_pair("Q", "good", "bad")
    from_hub, local = prepared(f"data/{name}"), prepared([f"data/{name}", tiny.write_rows("a.jsonl", PUBLISHED[name])])
    assert from_hub.train + from_hub.test == local.train == [expected]
    assert from_hub.manifest["options"]["card"]["labelled_by"]
    assert DatasetCard.load(Path(__file__).parents[2] / f"data_cards/{name}.md").data.license
