"""The chat templates that TRL ships, which `model.chat_template` can name, and the control tokens in a template."""

import os
import re
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from alignkit.data.rendering.template import ChatTemplate
from alignkit.models.locate import ADAPTER_CONFIG, PIPELINE_RECORD, run_record

_FOLDER = files("trl") / "chat_templates"
#: How model families spell their control tokens. Tags such as `<think>` and `<tool_call>` work as ordinary text.
_CONTROL_TOKEN = re.compile(
    r"""
      <\|[^\s<>|]+\|>                       # <|im_end|>
    | <\uff5c[^<>\uff5c]+\uff5c>            # the same with DeepSeek's full-width bars
    | <\|\w+> | <\w+\|>                     # <|turn> and <turn|>
    | <\w+_of_\w+>                          # <end_of_turn>
    | \[/?[A-Z_]{4,}\]                      # [INST]
    | </?(?:s|system|user|assistant)>
    """,
    re.VERBOSE,
)


@cache
def shipped_names() -> list[str]:
    """The names of TRL's templates, such as `qwen3`."""
    return sorted(file.name.removesuffix(".jinja") for file in _FOLDER.iterdir() if file.name.endswith(".jinja"))


def shipped_template(value: str | None) -> str | None:
    """The Jinja text of the template of TRL's that `model.chat_template` names, or None if it names something else.

    A file or a model folder of the same name comes first. A recipe makes the name of any existing folder absolute, so
    a path also counts if it leads to a folder that holds no model, or to the run that names this template.
    """
    name = os.path.basename(value or "")  # noqa: PTH119 (the value may be Jinja text)
    if value is None or name not in shipped_names():
        return None
    if os.path.isdir(value):  # noqa: PTH112
        is_named = not _holds_other_model(Path(value))
    else:
        is_named = value == name and not os.path.exists(value)  # noqa: PTH110
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8") if is_named else None


def near_names(value: str) -> list[str]:
    """The shipped templates whose names are most like `value`, which may be spelled as a model is: `Qwen2.5`."""
    spelled = re.sub(r"[\s.-]+", "_", value.strip().lower())
    names = [name for name in shipped_names() if "train" in spelled or not name.endswith("_training")]
    return get_close_matches(spelled, names, n=5)


def missing_control_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The control tokens that the tokenizer's chat template writes, and that the tokenizer splits into pieces."""
    written = _CONTROL_TOKEN.findall(ChatTemplate(tokenizer).all_markup)
    existing = tokenizer.get_added_vocab()
    return [text for text in dict.fromkeys(written) if text not in existing]


def _holds_other_model(folder: Path) -> bool:
    """Whether the folder is a model, or a run that was not trained with the template of the folder's own name."""
    if recipe := run_record(folder).get("recipe"):
        return os.path.basename(recipe["model"]["chat_template"] or "") != folder.name  # noqa: PTH119
    return any((folder / file).is_file() for file in ("config.json", ADAPTER_CONFIG, PIPELINE_RECORD))
