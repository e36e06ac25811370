"""Recognise TRL's dataset formats by their columns, and read a row of any of them into one `Example`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from alignkit.config.source import DatasetFormat
from alignkit.core.errors import UserError
from alignkit.data.conversation import INSTRUCTING_ROLES, Content, Message, as_turns
from alignkit.data.formats.columns import Row, is_blank, normal, number, thumb
from alignkit.data.formats.completion_columns import FURTHER_COLUMNS, from_columns
from alignkit.data.formats.messages import read_content, read_conversation, read_text_or_turns
from alignkit.data.formats.prompts import align_prompt, messages_as_prompt, require_no_stray_prompt, split_shared
from alignkit.data.formats.tool_calls import read_tools
from alignkit.data.formats.values import as_text
from alignkit.data.reading.cells import structured

COLUMNS: dict[DatasetFormat, tuple[str, ...]] = {
    "ranking": ("prompt", "completions"),
    "preference": ("chosen", "rejected"),
    "unpaired": ("prompt", "completion", "label"),
    "prompt_completion": ("prompt", "completion"),
    "messages": ("messages",),
    "text": ("text",),
    "prompt": ("prompt",),
}
#: The formats that a prompt is taken from, the preferred one first.
PROMPT_FORMATS: tuple[DatasetFormat, ...] = ("preference", "prompt", "messages", "text")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
#: `functions` is OpenAI's earlier name.
TOOL_COLUMNS = ("tools", "functions")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")


@dataclass(frozen=True)
class Example:
    """A row as text. The prompt and the completions are all plain text, or all conversations."""

    format: DatasetFormat
    prompt: Content
    answers: Sequence[Content]
    #: None if the row does not say which completions are better.
    scores: Sequence[float] | None = None
    #: `tools` and the row's `chat_template_kwargs`.
    template_arguments: dict[str, Any] = field(default_factory=dict)
    #: The columns of the row that it was read from.
    columns: frozenset[str] = field(default=frozenset(), compare=False)


def parse_row(row: Mapping[str, Any], shapes: Sequence[DatasetFormat]) -> Example:
    """Read `row` as the first of `shapes` whose columns it has. The caller adds the row's origin to any error."""
    _refuse_media(row)
    columns = {"chat_template_kwargs"}
    if list(shapes) != ["messages"] and (prompt := messages_as_prompt(row)) is not None:
        row = {name: value for name, value in row.items() if name != "messages"} | {"prompt": prompt}
        columns.add("messages")
    shape = _shape_of(row, shapes)
    columns.update(COLUMNS[shape])
    if shape in ("preference", "ranking"):
        columns.update(["prompt", "scores", "margin"])

    example = replace(_read_texts(dict(row), shape), columns=frozenset(columns))
    if shape != "text":
        example = _with_system_turn(example, row)
    if shape in ("unpaired", "prompt_completion"):
        example = _with_response_fields(example, row)
    return _with_template_arguments(example, row)


def prompt_of(example: Example) -> Example:
    """The example without its completions: a `text` whole, and `messages` without the assistant's closing turn."""
    prompt = example.prompt
    if example.format in ("text", "messages"):
        (prompt,) = example.answers
        if isinstance(prompt, list) and prompt and prompt[-1].role == "assistant":
            prompt = prompt[:-1]
    return replace(example, format="prompt", prompt=prompt, answers=[], scores=[])


def last_turn_of(example: Example) -> Example:
    """A `messages` row as a prompt, with its last trained turn as the completion. Other rows stay as they are."""
    if example.format != "messages":
        return example
    (conversation,) = example.answers
    assert isinstance(conversation, list)
    trained = [index for index, message in enumerate(conversation) if message.is_trained]
    last = trained[-1] if trained else len(conversation) - 1
    return replace(example, format="prompt_completion", prompt=conversation[:last], answers=[conversation[last:]])


def _refuse_media(row: Mapping[str, Any]) -> None:
    for name, value in row.items():
        if str(name).strip().lower() not in MEDIA_COLUMNS:
            continue
        is_empty = value in ([], "[]") if isinstance(value, list | str) else False
        if not is_empty and not (isinstance(value, str | float | None) and is_blank(value)):
            raise UserError(
                f"has `{name}`, and alignkit's models read only text. To use the text without it, give the source "
                f"rename: {{{name}: unused}}."
            )


def _shape_of(row: Mapping[str, Any], shapes: Sequence[DatasetFormat]) -> DatasetFormat:
    fitting = [shape for shape in shapes if all(column in row for column in COLUMNS[shape])]
    if not fitting:
        wanted = "; or ".join(" + ".join(COLUMNS[shape]) for shape in shapes)
        raise UserError(
            f"has the columns {', '.join(map(str, row)) or '(none)'}, but needs {wanted}. "
            "Add what is missing, or map the names in the source: rename: {yours: ours}, or columns: {ours: yours}."
        )
    return next((shape for shape in fitting if _is_filled(row, shape)), fitting[0])


def _is_filled(row: Mapping[str, Any], shape: DatasetFormat) -> bool:
    """A table that mixes formats has nulls in the other formats' columns. Half a pair or a null label is a fault."""
    filled = [row[column] is not None for column in COLUMNS[shape] if column != "label"]
    return any(filled) if shape == "preference" else all(filled)


def _read_texts(row: Row, shape: DatasetFormat) -> Example:
    """The prompt, the completions and their scores."""
    if shape == "messages":
        return Example(shape, [], [read_conversation(row["messages"], "messages")], [1.0])
    if shape == "text":
        return Example(shape, "", [as_text(row["text"], "text")], [1.0])
    if shape == "prompt":
        prompt, _ = align_prompt(read_content(row["prompt"], "prompt"), [])
        return Example(shape, prompt, [], [])

    scores: list[float] | None
    if shape == "preference":
        answers = [read_content(row[name], name) for name in COLUMNS[shape]]
        scores = [1.0, 0.0]
    elif shape == "ranking":
        answers = [read_text_or_turns(item, "completions") for item in structured(row, "completions", list)]
        scores = _scores(row, len(answers))
    else:
        answers = [read_content(row["completion"], "completion")]
        scores = [_label(row["label"]) if shape == "unpaired" else 1.0]

    if shape == "preference" and row.get("prompt") is None:
        prompt, answers = split_shared(answers)
        require_no_stray_prompt(row, prompt)
    else:
        prompt, answers = align_prompt(read_content(row["prompt"], "prompt"), answers)
    return Example(shape, prompt, answers, scores)


def _scores(row: Row, expected: int) -> list[float] | None:
    if row.get("scores") is None:
        return None
    scores = [number(score, "scores") for score in structured(row, "scores", list)]
    if len(scores) != expected:
        raise UserError(f"`scores` should be {expected} finite numbers, one a completion, not {row['scores']!r:.60}.")
    return scores


def _label(value: Any) -> float:
    label = thumb(value)
    if label is None:
        raise UserError(f"`label` should be true or false (or 1 or 0, up or down), not {value!r:.60}.")
    return label


def _with_system_turn(example: Example, row: Mapping[str, Any]) -> Example:
    """A `system` column becomes the first turn, unless the conversation opens with the same text already."""
    names = (name for name in row if normal(str(name)) in SYSTEM_COLUMNS and not is_blank(row[name]))
    if (column := next(names, None)) is None:
        return example
    system = Message("system", as_text(row[column], column))
    example = replace(example, columns=example.columns | {normal(column)})

    def with_system(turns: list[Message]) -> list[Message]:
        instructions = [turn.content.strip() for turn in turns[:2] if turn.role in INSTRUCTING_ROLES]
        return turns if system.content.strip() in instructions else [system, *turns]

    answers = [as_turns(answer, "assistant") for answer in example.answers]
    if example.format == "messages":
        return replace(example, answers=[with_system(answers[0])])
    return replace(example, prompt=with_system(as_turns(example.prompt, "user")), answers=answers)


def _with_response_fields(example: Example, row: Mapping[str, Any]) -> Example:
    """Join the reasoning and the tool calls that stand in columns of their own to a completion of one turn."""
    (answer,) = example.answers
    if isinstance(answer, str) or len(answer) != 1 or answer[0].reasoning or answer[0].tool_calls:
        return example
    fields = from_columns(answer[0].content, row)
    turn = replace(answer[0], reasoning=fields.reasoning, tool_calls=fields.tool_calls)
    return replace(example, answers=[[turn]], columns=example.columns | set(FURTHER_COLUMNS))


def _with_template_arguments(example: Example, row: Mapping[str, Any]) -> Example:
    arguments = structured(row, "chat_template_kwargs", dict)
    is_plain = isinstance(example.prompt, str)
    # Beside plain text, a column `functions` is more likely a part of a coding task than OpenAI's key.
    for column in TOOL_COLUMNS[:1] if is_plain else TOOL_COLUMNS:
        if tools := read_tools(row, column):
            if is_plain and example.format != "text":
                raise UserError("has `tools`, which only a chat template can show. Give the row as a conversation.")
            arguments = arguments | {"tools": tools}
            example = replace(example, columns=example.columns | {column})
            break
    return replace(example, template_arguments=arguments)
