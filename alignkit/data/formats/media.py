"""Refuse images, audio and video. alignkit's models read only text, and would be trained on half a question."""

import re
from collections.abc import Mapping
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.formats.values import is_filled

_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
#: The keys under which a message or a content part holds media.
MEDIA_KEYS = (*_MEDIA_COLUMNS, "image_url")

_NUMBER_OR_FLAG = re.compile(r"[\d.]+|true|false|yes|no|none|null|\[\]", re.IGNORECASE)
#: A list, a mapping, a data URL, an address, or a file's suffix.
_REFERENCE = re.compile(r"\A[\[{]|\Adata:|://|\.\w{2,4}\Z")


def refuse_media_columns(row: Mapping[str, Any]) -> None:
    """Refuse a row that has media in a column such as `image`."""
    for name, value in row.items():
        if str(name).strip().lower() in _MEDIA_COLUMNS and _is_media(value):
            raise UserError(
                f"has `{name}`, and alignkit's models read only text. To use the text without it, give the source "
                f"rename: {{{name}: null}}."
            )


def _is_media(value: Any) -> bool:
    """A column with such a name may also hold a flag, a count or a title. That is an ordinary unused column."""
    if not is_filled(value) or isinstance(value, bool | int | float):
        return False
    if not isinstance(value, str):
        return True
    text = value.strip()
    if _NUMBER_OR_FLAG.fullmatch(text):
        return False
    is_prose = " " in text and not _REFERENCE.search(text)
    return not is_prose


def refuse_media_keys(fields: Mapping[str, Any], column: str) -> None:
    """Refuse a message or a content part of `column` that has media under a key such as `image`."""
    for key in MEDIA_KEYS:
        if fields.get(key):
            raise media_error(key, column)


def is_media_type(part_type: str) -> bool:
    """Whether a content part's `type` names media, as `image_url` and `input_audio` do."""
    return any(word in part_type for word in MEDIA_KEYS)


def media_error(part_type: str, column: str) -> UserError:
    """The error for a message of `column` that holds something other than text."""
    return UserError(
        f"a message in `{column}` has content of the type {part_type!r:.40}, and alignkit's models read only text. "
        "Remove it from the message, or leave the row out."
    )
