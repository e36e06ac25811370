"""Write the short functions of Python's standard library as prompt-completion rows.

A row's prompt is the first line of a function's docstring, and its completion is the code.

Usage: python examples/python_rows.py OUTPUT.jsonl
"""

import ast
import json
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

MAX_CHARACTERS = 110


def rows_of(module: Path) -> Iterator[dict[str, str]]:
    """Yield a row for each function of the module that has a docstring and a short body."""
    for node in ast.walk(ast.parse(module.read_bytes())):
        if not isinstance(node, ast.FunctionDef):
            continue
        docstring = ast.get_docstring(node)
        statements = node.body[1:]  # without the docstring
        if not docstring or not statements:
            continue
        node.body = statements
        node.decorator_list = []
        code = ast.unparse(node)
        if len(code) <= MAX_CHARACTERS:
            yield {"prompt": docstring.splitlines()[0], "completion": f"\n{code}"}


def main() -> None:
    """Write the rows of all top-level modules to the file that the command line names."""
    output = Path(sys.argv[1])
    output.parent.mkdir(parents=True, exist_ok=True)
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with output.open("w", encoding="utf-8") as file:
        for module in modules:
            for row in rows_of(module):
                file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main()
