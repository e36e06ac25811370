"""Alignment fine-tuning from one recipe file. `__all__`, here and in `extend`, is the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from alignkit.core.errors import UserError

if TYPE_CHECKING:
    from alignkit.workflow.catalog import list_names as list
    from alignkit.workflow.data_verbs import audit, prepare
    from alignkit.workflow.importing import import_recipe
    from alignkit.workflow.inference import generate, score
    from alignkit.workflow.starting import init, schema
    from alignkit.workflow.verbs import check, index, label, merge, prefetch, push, report, train
    from alignkit.workflow.verbs import evaluate as eval

__all__ = [
    "UserError",
    "audit",
    "check",
    "eval",
    "generate",
    "import_recipe",
    "index",
    "init",
    "label",
    "list",
    "merge",
    "prefetch",
    "prepare",
    "push",
    "report",
    "schema",
    "score",
    "train",
]

# The verbs load on first use, so that `alignkit --help` does not wait for torch.
_VERBS = {
    "audit": ("data_verbs", "audit"),
    "check": ("verbs", "check"),
    "eval": ("verbs", "evaluate"),
    "report": ("verbs", "report"),
    "generate": ("inference", "generate"),
    "import_recipe": ("importing", "import_recipe"),
    "init": ("starting", "init"),
    "schema": ("starting", "schema"),
    "index": ("verbs", "index"),
    "label": ("verbs", "label"),
    "list": ("catalog", "list_names"),
    "merge": ("verbs", "merge"),
    "prefetch": ("verbs", "prefetch"),
    "prepare": ("data_verbs", "prepare"),
    "push": ("verbs", "push"),
    "score": ("inference", "score"),
    "train": ("verbs", "train"),
}


def __getattr__(name: str) -> Any:
    if name not in _VERBS:
        raise AttributeError(f"module 'alignkit' has no attribute {name!r}")
    module, function = _VERBS[name]
    return getattr(import_module(f"alignkit.workflow.{module}"), function)
