"""Every method and decoder gives the numbers, texts and files that are recorded in `tests/recorded/`."""

from contextlib import chdir

import pytest

import alignkit
from tests.recorded import cases, storage
from tests.recorded.comparing import assert_close

#: Files that a run may have and the release's runs had not.
NEWER_FILES = {"exports.json", "export_template.zip", "verdict_samples.jsonl"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("recorded")
    with chdir(path):
        cases.write_inputs()
    return path


@pytest.fixture(autouse=True)
def in_shared_folder(folder, isolated, monkeypatch):
    """The cases share a folder, so that a run that others start from is trained once."""
    monkeypatch.chdir(folder)


def test_every_method_and_decoder_has_a_case():
    assert sorted(cases.METHODS) == sorted(entry["name"] for entry in alignkit.list("methods"))
    assert sorted(cases.DECODERS) == sorted(entry["name"] for entry in alignkit.list("decoders"))


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_run_logs_and_stores_what_was_recorded(name):
    actual, recorded = cases.observe_run(name), storage.read_runs()[name]
    assert_close(actual["metrics"], recorded["metrics"])
    assert_close(actual["summary"], recorded["summary"])
    assert set(actual["fingerprints"]) <= set(recorded["fingerprints"])  # the release also listed absent components
    assert set(actual["files"]) - NEWER_FILES == set(recorded["files"]) - NEWER_FILES
    assert actual["tensor_names"] == recorded["tensor_names"]
    assert_close(actual["tensor_norms"], recorded["tensor_norms"], absolute=1e-7)


@pytest.mark.parametrize("name", cases.ESTIMATES)
def test_check_estimates_the_recorded_memory(name):
    assert_close(cases.observe_estimate(name), storage.read("estimates")[name])


@pytest.mark.parametrize("name", cases.DECODERS)
def test_a_decoder_writes_what_was_recorded(name):
    assert_close(cases.observe_decoder(name), storage.read("decoders")[name])
