"""Short functions of Python's standard library as rows: the docstring's first line, and then the code."""

import ast
import json
import sys
import sysconfig
from pathlib import Path

LONGEST = 110

out = Path(sys.argv[1])
out.parent.mkdir(parents=True, exist_ok=True)
with out.open("w", encoding="utf-8") as file:
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(module.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)) and node.body[1:]:
                node.body, node.decorator_list = node.body[1:], []
                if len(code := ast.unparse(node)) <= LONGEST:
                    file.write(json.dumps({"prompt": text.splitlines()[0], "completion": f"\n{code}"}) + "\n")
