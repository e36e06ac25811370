"""Print a command's result to stdout, with users' control characters shown as text."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from alignkit.core.escaping import visible, visible_json


def print_text(text: object, end: str = "\n") -> None:
    """Print a command's result, which may quote users' rows and file names."""
    print(visible(str(text)), end=end)


def print_json(result: dict[str, Any]) -> None:
    """Print a command's result as JSON."""
    print(json.dumps(result, indent=2))


def consume(rows: Iterator[dict[str, Any]], to_stdout: bool) -> None:
    """Run a stream of rows to its end. With --out, the stream writes the file itself."""
    from alignkit.core.files import json_line

    for row in rows:
        if to_stdout:
            sys.stdout.write(visible_json(json_line(row)))
