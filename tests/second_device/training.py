"""Train the cases of `tests/recorded/cases.py` on the second device."""

import pytest

import alignkit
from alignkit.methods import METHODS
from tests.recorded import cases
from tests.second_device.device import NAME

PRODUCTION = [name for name in METHODS if METHODS[name].__module__.startswith("alignkit.methods.")]
#: One method of each research family that has any. The family `search` has only decoders.
RESEARCH = ["scratchgan", "mdlm", "rag", "cont", "raml"]


def with_the_rest_slow(names, quick):
    """The `names` as parameters of a test. Those that are not `quick` run only in `make test-all`."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def train(case, folder, overrides=None):
    """Train a case, on whichever device the process has, and return its summary."""
    cases.make_what_is_named(cases.RUNS[case])
    return alignkit.train(cases.RECIPE, cases.RUNS[case] | (overrides or {}) | {"output_dir": str(folder)})


def assert_took_cudas_branches(summary, dtype):
    """A run that fell back to plain kernels, or ended without its verdict, would hide a fault."""
    assert (summary["device"], summary["dtype"]) == (NAME, dtype)
    assert not summary.get("kernel_fallbacks")
    assert "no_verdict" not in [warning["code"] for warning in summary["warnings"]]
