"""Other toolkits' rows, each turned into one of TRL's. Column names are in their normal form here."""

import re
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.conversation import as_json, as_turns
from alignkit.data.formats.columns import ANSWERS, PROMPTS, THUMBS, Row, first_of, is_blank, number, numbered, thumb
from alignkit.data.formats.messages import read_content, read_conversation
from alignkit.data.formats.tool_calls import read_tools
from alignkit.data.formats.values import as_text
from alignkit.data.reading.cells import structured

#: A message and a prompt or completion as they stand in a row, before they are read into a conversation.
Message = dict[str, Any]
Content = str | list[Message]

SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def is_transcript(row: Row) -> bool:
    texts = (f"{row.get('prompt') or ''}{row.get(name)}" for name in ("chosen", "rejected"))
    return isinstance(row.get("chosen"), str) and all(
        re.match(r"\s*Human:", t) and "\n\nAssistant:" in t for t in texts
    )


def transcript(row: Row) -> Row:
    start = as_text(row.get("prompt"), "prompt")
    return {name: _turns_of(start + as_text(row[name], name)) for name in ("chosen", "rejected")}


def _turns_of(text: str) -> list[Message]:
    """Speakers alternate and the assistant ends, so any other marker is a part of someone's text."""
    marks: list[re.Match[str]] = []
    for mark in SPEAKER.finditer(text):
        if mark[1] == ("Assistant" if len(marks) % 2 else "Human"):
            marks.append(mark)
    if not (marks := marks[: len(marks) // 2 * 2]) or marks[0].start():
        raise UserError("is no transcript of `Human:` and `Assistant:` turns.")
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    return [
        {"role": "user" if mark[1] == "Human" else "assistant", "content": text[mark.end() : end].strip()}
        for mark, end in zip(marks, ends, strict=True)
    ]


def sharegpt(row: Row) -> Row:
    turns = [*_system(row), *_turns_in(row["conversations"], "conversations")]
    if "chosen" in row and "rejected" in row:
        answers = {name: _sharegpt_answer(row[name], name) for name in ("chosen", "rejected")}
        return {"prompt": turns, **answers, **_tools(row)}
    is_unanswered = bool(turns) and turns[-1]["role"] != "assistant"
    if is_unanswered and first_of(row, ANSWERS):
        return _with_answer(turns, row) | _tools(row)
    return _with_label(turns, row) | _tools(row)


def _turns_in(value: Any, name: str) -> list[Message]:
    return [message.as_dict() for message in read_conversation(value, name)]


def _sharegpt_answer(value: Any, name: str) -> Content:
    return as_json(as_turns(read_content(value, name), "assistant"))


def _tools(row: Row) -> Row:
    tools = read_tools(row, "tools")
    return {"tools": tools} if tools else {}


def has_answer_to_messages(row: Row) -> bool:
    """Whether `messages` waits for the assistant's turn, and a column such as `response` holds that."""
    if "prompt" in row or is_blank(row.get("messages")) or not (first_of(row, ANSWERS) or compared_columns(row)):
        return False
    try:
        conversation = read_conversation(row["messages"], "messages")
    except UserError:
        return False
    return bool(conversation) and conversation[-1].role != "assistant"


def answered_messages(row: Row) -> Row:
    """`messages` as the prompt, with the answers in other columns under TRL's names."""
    return _with_answer(_turns_in(row["messages"], "messages"), row)


def _with_answer(messages: list[Message], row: Row) -> Row:
    converted: Row = {"messages": messages}
    if names := compared_columns(row):
        return converted | {"chosen": row[names[0]], "rejected": row[names[1]]}
    converted["completion"] = row[_needed(row, ANSWERS)]
    if tag := label_column(row):
        converted["label"] = row[tag]
    return converted


def alpaca(row: Row) -> Row:
    prompt = _system(row)
    for exchange in structured(row, "history", list):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise UserError(f"`history` should hold pairs of an instruction and a response, not {exchange!r:.60}.")
        prompt += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    prompt.append({"role": "user", "content": _with_context(row, "instruction")})
    if "chosen" in row and "rejected" in row:
        return {"prompt": prompt, "chosen": row["chosen"], "rejected": row["rejected"]}
    if (name := first_of(row, ANSWERS)) is None:
        return {"prompt": prompt}
    if isinstance(answer := row[name], list) and len(answer) == 2 and all(isinstance(text, str) for text in answer):
        return {"prompt": prompt, "chosen": answer[0], "rejected": answer[1]}
    return {"prompt": prompt, "completion": answer} | ({"label": row[tag]} if (tag := label_column(row)) else {})


def openai(row: Row) -> Row:
    asked = structured(row, "input", dict)
    answers = {"chosen": row["preferred_output"], "rejected": row["non_preferred_output"]}
    return {"prompt": asked.get("messages") or [], **answers} | _tools(asked)


def compared_columns(row: Row) -> list[str]:
    """`chosen` and `rejected`, also as in `chosen_response`."""
    forms = ["{}", *(form for word in ANSWERS for form in (f"{{}}_{word}", f"{word}_{{}}"))]
    pairs = ([form.format("chosen"), form.format("rejected")] for form in forms)
    return next((names for names in pairs if all(map(row.__contains__, names))), [])


def question(row: Row) -> Row:
    """TRL's rows under other names. Its own `prompt` stays as it is: the other columns may be a reward's."""
    if has_answer_to_messages(row):
        return answered_messages(row)
    prompt = row["prompt"] if "prompt" in row else prompt_in(row)
    if names := compared_columns(row):
        return {"prompt": prompt, "chosen": row[names[0]], "rejected": row[names[1]]}
    return {"prompt": prompt, "completion": row[_needed(row, ANSWERS)]}


def thumbs(row: Row) -> Row:
    if has_answer_to_messages(row):
        return answered_messages(row)
    if "messages" in row:
        return _with_label(structured(row, "messages", list), row)
    return {"prompt": prompt_in(row), "completion": row[_needed(row, ANSWERS)], "label": row[_needed(row, THUMBS)]}


def label_column(row: Row) -> str | None:
    """`rating` and `vote` may hold stars instead, so a number there is no thumb. `feedback` may hold a comment."""
    row = dict(row)  # looking at a column is not using it
    for name in filter(row.__contains__, THUMBS):
        is_number = re.fullmatch(r"[\d.,]+", str(row[name]))
        is_verdict = name in ("thumbs", "thumb", "kto_tag") or (name == "feedback" and len(str(row[name])) < 20)
        if is_verdict or (thumb(row[name]) is not None and not (is_number and name in ("rating", "vote"))):
            return name
    return None


def scored(row: Row) -> Row:
    """Several answers in one row, with scores or with ranks, of which the lowest is the best."""
    names = tuple(row)
    if columns := numbered(names, ANSWERS):
        marks = numbered(names, ("score", "rating", "rank"))
        if set(marks) != set(columns):
            raise UserError(f"needs one score or rank for each of {', '.join(columns.values())}.")
        kept = [s for s in columns if not (is_blank(row[columns[s]]) and is_blank(row[marks[s]]))]
        answers, values = [row[columns[s]] for s in kept], [number(row[marks[s]], marks[s]) for s in kept]
        is_rank = next(iter(marks.values())).startswith("rank")
    else:
        name = _needed(row, ("scores", "ratings", "ranks"))
        answers = structured(row, _needed(row, ("completions", "responses", "answers", "outputs")), list)
        values, is_rank = [number(value, name) for value in structured(row, name, list)], name == "ranks"
    return {"prompt": prompt_in(row), "completions": answers, "scores": [-v if is_rank else v for v in values]}


def prompt_in(row: Row) -> Content:
    """Plain text stays plain under the name `prompt` alone. An instruction or question is a user's turn."""
    worded = (name for name in PROMPTS if name in row and not str(row[name]).isdigit())  # a number may be its id
    name = next(worded, None) or _needed(row, PROMPTS)
    content = read_content(row[name], name)
    if isinstance(content, str) and not (content := _with_context(row, name)).strip():
        raise UserError(f"has a blank `{name}`. Where cells are merged, give each row its own copy.")
    if isinstance(content, str):
        is_plain = name == "prompt" and not _system(row)
        return content if is_plain else [*_system(row), {"role": "user", "content": content}]
    turns = row[name] if isinstance(row[name], list) else as_json(content)
    return [*_system(row), *turns]


def _needed(row: Row, names: tuple[str, ...]) -> str:
    if (name := first_of(row, names)) is None:
        raise UserError(f"has no `{names[0]}`. Name its column in the source: columns: {{{names[0]}: yours}}.")
    return name


def _with_context(row: Row, name: str) -> str:
    asked = as_text(row.get(name), name)
    further = (as_text(row.get(other), other) for other in ("input", "context") if other != name)
    return "\n\n".join(filter(str.strip, [asked, *(text for text in further if len(text) < 20 or text not in asked)]))


def _system(row: Row) -> list[Message]:
    return [] if is_blank(row.get("system")) else [{"role": "system", "content": row["system"]}]


def _with_label(turns: list[Message], row: Row) -> Row:
    if (name := label_column(row)) is None:
        return {"messages": turns}
    if not turns or read_conversation(turns[-1:], "messages")[-1].role != "assistant":
        raise UserError(f"has `{name}`, but does not end with the assistant's turn that it judges.")
    return {"prompt": turns[:-1], "completion": turns[-1:], "label": row[name]}
