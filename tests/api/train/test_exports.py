"""A finished run whose exported weights are lost, and a disk that fills while they are written."""

import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import alignkit
from alignkit import UserError
from alignkit.api.train import exporting
from tests.support import runs


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "deleted": shutil.rmtree,
    "truncated": lambda folder: next(folder.glob("*model.safetensors")).write_bytes(b"half"),
    "one bit": lambda folder: flip_last_byte(next(folder.glob("*model.safetensors"))),
    "no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
}


@contextmanager
def files_limited_to(size):
    """The system refuses longer files, so each library meets a real failed write, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", ["adapter", "model", "discriminator"])
def test_a_lost_export_is_written_again_byte_for_byte(name, recipe, online):
    overrides = {"adapter": {}, "model": {"model.lora": None}, "discriminator": runs.small_gan("gumbel_gan", None)}
    summary = alignkit.train(recipe, overrides[name] | {"train.max_steps": 2})
    folder = Path("run", name)
    before = runs.snapshot("run")
    for damage in DAMAGE.values():
        damage(folder)
        with pytest.raises(UserError, match=r"Export it again .* alignkit train \S*run$"):
            alignkit.push(folder if name == "discriminator" else "run", "me/model", dry_run=True)
        with runs.recorded() as seen:
            assert alignkit.train("run") == summary | {"output_dir": "run"}
        assert not seen.updates
        assert before.items() <= runs.snapshot("run").items()
    assert next(Path(f"run/damaged/{name}-1").glob("*model.safetensors")).read_bytes() == b"half"


def test_an_edited_card_or_config_is_no_damage(recipe, request):
    alignkit.train(recipe)
    Path("run/adapter/README.md").write_text("Mine.")
    Path("run/adapter/generation_config.json").write_text("{}")
    request.getfixturevalue("no_weights")
    alignkit.train(recipe)
    assert Path("run/adapter/README.md").read_text() == "Mine."


def test_without_the_last_checkpoint_the_advice_leads_to_the_same_weights(recipe):
    alignkit.train(recipe, ["train.save_steps=1"])
    weights = Path("run/adapter/adapter_model.safetensors").read_bytes()
    Path("run/exports.json").unlink()  # as in a run of the first release
    shutil.rmtree("run/adapter")
    shutil.rmtree("run/checkpoints/step-00000003")
    with pytest.raises(UserError, match=r"adapter is missing. Export it again"):
        alignkit.merge("run", out="merged")
    with pytest.raises(UserError, match=r"checkpoint of the last step is missing.*delete \S*summary.json"):
        alignkit.train("run")
    Path("run/summary.json").unlink()
    alignkit.train("run")
    assert Path("run/adapter/adapter_model.safetensors").read_bytes() == weights


def test_a_pipeline_exports_a_stage_again_and_keeps_the_later_ones(recipe):
    stages = {"first": {"method": "sft"}, "second": {"model": {"name": "stage:first"}}}
    alignkit.train(recipe | {"stages": stages})
    before = runs.snapshot("run/second")
    shutil.rmtree("run/first/adapter")
    with runs.recorded() as seen:
        alignkit.train(recipe | {"stages": stages})
    assert not seen.updates
    assert runs.snapshot("run/second") == before


@pytest.mark.parametrize("library", ["safetensors", "tokenizers"])
def test_a_full_disk_in_the_final_save_or_in_merge_loses_nothing(library, recipe, monkeypatch):
    recipe["model"]["lora"] |= {"r": 1, "target_modules": ["q_proj"]} if library == "tokenizers" else {"r": 16}
    export = exporting.export

    def export_to_full_disk(*arguments):
        with files_limited_to(8000):
            export(*arguments)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"too large.*safe in the last checkpoint"):
        patch.setattr(exporting, "export", export_to_full_disk)
        alignkit.train(recipe)
    with runs.recorded() as seen:
        assert alignkit.train(recipe)["steps"] == 3
    assert not seen.updates

    with pytest.raises(OSError, match="too large"), files_limited_to(8000):
        alignkit.merge("run", out="out/merged")
    assert not list(Path("out").iterdir())
