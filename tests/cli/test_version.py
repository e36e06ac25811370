"""`alignkit --version`."""

import tomllib

from tests.support.pages import ROOT


def test_the_version_is_the_projects(cli):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (0, f"alignkit {project['version']}\n", "")
