"""Alignment fine-tuning from one recipe file. `__all__`, here and in `extend`, is the whole public interface."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from alignkit.core.errors import UserError

if TYPE_CHECKING:
    from alignkit.api.chat.commands import chat
    from alignkit.api.data.commands import audit, prepare
    from alignkit.api.doctor.commands import doctor
    from alignkit.api.evaluate.commands import evaluate as eval
    from alignkit.api.evaluate.commands import report
    from alignkit.api.index import index
    from alignkit.api.infer.commands import generate, score
    from alignkit.api.label.commands import label
    from alignkit.api.load import load
    from alignkit.api.publish.commands import merge, push
    from alignkit.api.recipes.catalog import list_names as list
    from alignkit.api.recipes.importing import import_recipe
    from alignkit.api.recipes.starting import init, schema
    from alignkit.api.sweep.commands import sweep
    from alignkit.api.train.commands import check, prefetch, train

__all__ = [
    "UserError",
    "audit",
    "chat",
    "check",
    "doctor",
    "eval",
    "generate",
    "import_recipe",
    "index",
    "init",
    "label",
    "list",
    "load",
    "merge",
    "prefetch",
    "prepare",
    "push",
    "report",
    "schema",
    "score",
    "sweep",
    "train",
]

# The functions are imported on first use, so that `alignkit --help` does not wait for torch.
_FUNCTIONS = {
    "audit": "data.commands:audit",
    "chat": "chat.commands:chat",
    "check": "train.commands:check",
    "doctor": "doctor.commands:doctor",
    "eval": "evaluate.commands:evaluate",
    "generate": "infer.commands:generate",
    "import_recipe": "recipes.importing:import_recipe",
    "index": "index:index",
    "init": "recipes.starting:init",
    "label": "label.commands:label",
    "list": "recipes.catalog:list_names",
    "load": "load:load",
    "merge": "publish.commands:merge",
    "prefetch": "train.commands:prefetch",
    "prepare": "data.commands:prepare",
    "push": "publish.commands:push",
    "report": "evaluate.commands:report",
    "schema": "recipes.starting:schema",
    "score": "infer.commands:score",
    "sweep": "sweep.commands:sweep",
    "train": "train.commands:train",
}


def __getattr__(name: str) -> Any:
    if name not in _FUNCTIONS:
        raise AttributeError(f"module 'alignkit' has no attribute {name!r}")
    return resolve_name(f"alignkit.api.{_FUNCTIONS[name]}")
