"""The code and the commands in the docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    """The arguments of each `alignkit` command."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").replace(" && ", "\n").splitlines()
    words = (shlex.split(line, comments=True) for line in lines)
    return [own[own.index("alignkit") + 1 :] for own in words if "alignkit" in own]


def write_examples(folder):
    """The files that the page on extending shows."""
    for code in blocks("docs/extending.md", "python"):
        Path(folder, code.partition("\n")[0].removeprefix("# ")).write_text(code)
