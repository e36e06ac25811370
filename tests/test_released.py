"""What users have written against a release, and stored with it, keeps working."""

import json
import shutil
from pathlib import Path

import pytest

import alignkit
from alignkit import UserError
from tests.released.write import HERE, answers, public_names
from tests.support import runs

#: Each record, and what opens it.
RECORDS = {
    "run/run.json": lambda: alignkit.train("recipe.yaml"),
    "run/summary.json": lambda: (alignkit.report("run"), alignkit.push("run", "me/run", dry_run=True)),
    "stopped/checkpoints/*/state.json": lambda: alignkit.train("recipe.yaml", ["output_dir=stopped"]),
    "prepared/manifest.json": lambda: alignkit.push("prepared", "me/pairs", dry_run=True),
    "index/index.json": lambda: alignkit.index("notes.txt", out="index"),
    "mdlm/adapter/diffusion.json": lambda: alignkit.generate("mdlm", ["red"], ["decoder.num_steps=1"]),
    "rag/adapter/retriever.json": lambda: alignkit.generate(
        "rag", ["red"], ["decoder={name: rag, index: index, max_new_tokens: 1}"]
    ),
}


@pytest.fixture(autouse=True, params=sorted(path.name for path in HERE.glob("v[0-9]")))
def stored(request, tmp_path, isolated):
    shutil.copytree(HERE / request.param, tmp_path, dirs_exist_ok=True)


def test_every_public_name_is_listed_and_every_listed_one_exists():
    listed, actual = set((HERE / "names.txt").read_text().splitlines()), public_names()
    assert listed - actual == set(), "a released name is gone"
    assert actual - listed == set(), "run: python -m tests.released.write"


def test_stored_models_and_indexes_give_their_answers():
    assert answers() == json.loads(Path("answers.json").read_text())
    assert alignkit.index("notes.txt", out="index")["embedded"] == 0


@pytest.mark.parametrize("folder", ["stopped", "afresh"])
def test_a_stored_recipe_on_prepared_rows_resumes_or_trains_to_the_stored_run(folder):
    alignkit.train("recipe.yaml", [f"output_dir={folder}"])
    runs.assert_same_run(folder, "run")


@pytest.mark.parametrize("record", RECORDS)
def test_a_newer_format_is_refused(record):
    (path,) = Path().glob(record)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        RECORDS[record]()


@pytest.mark.parametrize("record", RECORDS)
def test_a_record_with_any_part_lost_gives_a_result_or_a_message(record, tmp_path, tmp_path_factory):
    (path,) = Path().glob(record)
    whole, folder, kept = json.loads(path.read_text()), Path(path.parts[0]), tmp_path_factory.mktemp("kept")
    shutil.copytree(folder, kept, dirs_exist_ok=True)
    outcomes = []
    for damaged in [
        [],
        *(whole | {key: None} for key in whole),
        *({k: whole[k] for k in whole if k != key} for key in whole),
    ]:
        shutil.rmtree(folder)
        shutil.copytree(kept, folder)
        path.write_text(json.dumps(damaged))
        try:
            RECORDS[record]()
        except UserError:
            continue
        except Exception as error:
            outcomes.append(
                f"{[key for key in whole if key not in damaged or damaged[key] != whole[key]]}: {error!r:.80}"
            )
    assert outcomes == []
