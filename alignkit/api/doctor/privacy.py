"""Keep secrets and personal details out of a report. Libraries' error messages can hold both."""

import getpass
import os
import re
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from alignkit.api.doctor.results import CheckResult

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|_KEY", re.IGNORECASE)
#: A shorter value, as in TOKENIZERS_PARALLELISM=false, is a setting.
_MIN_SECRET_LENGTH = 6
_PATTERNS = {
    r"\b[a-z][a-z0-9+]*://[^\s'\"]+": "<url>",
    r"\bhf_[A-Za-z0-9]{20,}": "<secret>",
    r"\b[\w.+-]+@[\w-]+\.[\w.]+": "<email>",
    r"(?<![\w.])(\d{1,3}\.){3}\d{1,3}(?!\.?\w)": "<address>",
    r"\[[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]+\]": "<address>",
}
_ABSOLUTE_PATH = re.compile(r"(?<![\w./])(/[^\s/'\":,()]+){2,}")
#: The part of a source file's path that is the same on every machine.
_IN_PACKAGE = re.compile(r".*(?:-packages/|/(?=alignkit/))(.+\.py)")


def without_private_details(result: CheckResult) -> CheckResult:
    """Remove secrets, addresses, folders and the names of user and host from the texts of a failure.

    The other results hold only the checks' own words and figures.
    """
    if result.status != "fail":
        return result
    return replace(result, reason=_cleaned(result.reason), trace=[_cleaned(line) for line in result.trace])


def _cleaned(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, "<secret>")
    for pattern, stand_in in _PATTERNS.items():
        text = re.sub(pattern, stand_in, text)
    text = _ABSOLUTE_PATH.sub(_without_folders, text)
    for name, stand_in in _names().items():
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", stand_in, text)
    return text


def _without_folders(path: re.Match[str]) -> str:
    in_package = _IN_PACKAGE.fullmatch(path[0])
    return in_package[1] if in_package else f".../{Path(path[0]).name}"


def _names() -> dict[str, str]:
    """The names of this host, of the launch's main host and of the user, each with what stands in for it."""
    names = {}
    for host in (socket.gethostname(), os.environ.get("MASTER_ADDR", "")):
        names[host] = "<host>"
        if host[:1].isalpha():
            names[host.partition(".")[0]] = "<host>"
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return {name: stand_in for name, stand_in in names.items() if name}
