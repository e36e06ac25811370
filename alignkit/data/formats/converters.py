"""Turn a row of another toolkit's format into one of TRL's. Column names are in their normal spelling here.

A column that a converter reads counts as used. To look at a column without using it, copy the row with `dict` first.
"""

import re
from typing import Any

from alignkit.core.errors import UserError
from alignkit.data.conversation import as_json, as_turns
from alignkit.data.formats.columns import (
    ANSWERS,
    PROMPTS,
    THUMBS,
    Row,
    first_of,
    is_blank,
    number,
    numbered,
    read_label,
)
from alignkit.data.formats.messages import read_content, read_messages
from alignkit.data.formats.system_prompts import needs_system_turn, opens_with_system_prompt, read_system_prompt
from alignkit.data.formats.tool_calls import read_tools
from alignkit.data.formats.values import as_text
from alignkit.data.reading.cells import structured

#: A message as it stands in a row, before it is read into a `Message`.
MessageDict = dict[str, Any]

#: The columns of `scored` rows: those that list the completions and their scores, and the stems of numbered scores.
COMPLETION_LISTS = ("completions", "responses", "answers", "outputs")
SCORE_LISTS = ("scores", "ratings", "ranks")
SCORE_STEMS = ("score", "rating", "rank")

_PAIR_COLUMNS = [("chosen", "rejected")]
for _word in ANSWERS:
    _PAIR_COLUMNS += [(f"chosen_{_word}", f"rejected_{_word}"), (f"{_word}_chosen", f"{_word}_rejected")]

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
#: A `feedback` of this many characters is a comment, and no label.
_COMMENT_LENGTH = 20
#: An `input` of fewer characters may occur in its instruction by chance, so it is always added.
_SHORT_CONTEXT = 20


def is_transcript(row: Row) -> bool:
    """Whether `chosen` and `rejected`, after any `prompt`, are texts of `Human:` and `Assistant:` turns."""
    if not isinstance(row.get("chosen"), str):
        return False
    for name in ("chosen", "rejected"):
        text = f"{row.get('prompt') or ''}{row.get(name)}"
        if not re.match(r"\s*Human:", text) or "\n\nAssistant:" not in text:
            return False
    return True


def transcript(row: Row) -> Row:
    """Anthropic's HH format: a pair of transcripts becomes a pair of whole conversations."""
    prompt = as_text(row.get("prompt"), "prompt")
    return {name: _transcript_turns(prompt + as_text(row[name], name)) for name in ("chosen", "rejected")}


def _transcript_turns(text: str) -> list[MessageDict]:
    """Speakers alternate and the assistant ends, so any other marker is a part of someone's text."""
    markers: list[re.Match[str]] = []
    for marker in _SPEAKER.finditer(text):
        expected_speaker = "Assistant" if len(markers) % 2 else "Human"
        if marker[1] == expected_speaker:
            markers.append(marker)
    if len(markers) % 2:
        markers.pop()
    if not markers or markers[0].start() > 0:
        raise UserError("is no transcript of `Human:` and `Assistant:` turns.")

    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    turns = []
    for marker, end in zip(markers, ends, strict=True):
        role = "user" if marker[1] == "Human" else "assistant"
        turns.append({"role": role, "content": text[marker.end() : end].strip()})
    return turns


def sharegpt(row: Row) -> Row:
    """ShareGPT's `conversations`: a whole conversation, perhaps labelled, or the prompt of other columns."""
    conversation = read_messages(row["conversations"], "conversations")
    turns = _with_system_prompt([message.as_dict() for message in conversation], row)
    if "chosen" in row and "rejected" in row:
        converted: Row = {"prompt": turns}
        for name in ("chosen", "rejected"):
            converted[name] = as_json(as_turns(read_content(row[name], name), "assistant"))
    elif turns and turns[-1]["role"] != "assistant" and _has_completion_column(row):
        converted = {"messages": turns} | _completion_columns(row)
    else:
        converted = _with_label(turns, row)
    return converted | _tools(row)


def _tools(row: Row) -> Row:
    tools = read_tools(row, "tools")
    return {"tools": tools} if tools else {}


def has_completion_for_messages(row: Row) -> bool:
    """Whether `messages` waits for the assistant's turn, and a column such as `response` holds that."""
    if "prompt" in row or is_blank(row.get("messages")) or not _has_completion_column(row):
        return False
    try:
        conversation = read_messages(row["messages"], "messages")
    except UserError:
        return False
    return bool(conversation) and conversation[-1].role != "assistant"


def _has_completion_column(row: Row) -> bool:
    return first_of(row, ANSWERS) is not None or pair_columns(row) is not None


def _completion_columns(row: Row) -> Row:
    """The row's pair, or else its one completion with any label, under TRL's names."""
    pair = _pair(row)
    if pair:
        return pair
    return {"completion": row[_required_column(row, ANSWERS)]} | _label(row)


def _pair(row: Row) -> Row:
    names = pair_columns(row)
    if names is None:
        return {}
    chosen, rejected = names
    return {"chosen": row[chosen], "rejected": row[rejected]}


def _label(row: Row) -> Row:
    name = label_column(row)
    return {} if name is None else {"label": row[name]}


def alpaca(row: Row) -> Row:
    """Alpaca's format: `instruction` with any `input` is the user's turn, after the exchanges in `history`."""
    turns: list[MessageDict] = []
    for exchange in structured(row, "history", list):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise UserError(f"`history` should hold pairs of an instruction and a response, not {exchange!r:.60}.")
        turns.append({"role": "user", "content": exchange[0]})
        turns.append({"role": "assistant", "content": exchange[1]})
    turns.append({"role": "user", "content": _with_context(row, "instruction")})
    converted: Row = {"prompt": _with_system_prompt(turns, row)}

    if is_alpaca_pair(row):
        return converted | _pair(row)
    output_column = first_of(row, ANSWERS)
    if output_column is None:
        return converted
    output = row[output_column]
    # LLaMA-Factory's earlier layout for a pair.
    if isinstance(output, list) and len(output) == 2 and all(isinstance(text, str) for text in output):
        return converted | {"chosen": output[0], "rejected": output[1]}
    return converted | {"completion": output} | _label(row)


def is_alpaca_pair(row: Row) -> bool:
    """Whether an `instruction` has a pair. Names such as `chosen_response` count unless it has an `output` too."""
    if "chosen" in row and "rejected" in row:
        return True
    return first_of(row, ANSWERS) is None and pair_columns(row) is not None


def openai(row: Row) -> Row:
    """OpenAI's format for preference fine-tuning."""
    request = structured(row, "input", dict)
    return {
        "prompt": request.get("messages") or [],
        "chosen": row["preferred_output"],
        "rejected": row["non_preferred_output"],
        **_tools(request),
    }


def pair_columns(row: Row) -> tuple[str, str] | None:
    """The names of the row's `chosen` and `rejected` columns, also as in `chosen_response` or `response_chosen`."""
    for chosen, rejected in _PAIR_COLUMNS:
        if chosen in row and rejected in row:
            return chosen, rejected
    return None


def question(row: Row) -> Row:
    """TRL's rows under other names. A column `prompt` stays as it is, since the other columns may be a reward's."""
    if has_completion_for_messages(row):
        return {"messages": row["messages"]} | _completion_columns(row)
    prompt = row["prompt"] if "prompt" in row else prompt_in(row)
    pair = _pair(row)
    if pair:
        return {"prompt": prompt} | pair
    return {"prompt": prompt, "completion": row[_required_column(row, ANSWERS)]}


def thumbs(row: Row) -> Row:
    """One completion, or a conversation's last turn, with a label that says whether it is good."""
    if has_completion_for_messages(row):
        return {"messages": row["messages"]} | _completion_columns(row)
    if "messages" in row:
        return _with_label(structured(row, "messages", list), row)
    return {
        "prompt": prompt_in(row),
        "completion": row[_required_column(row, ANSWERS)],
        "label": row[_required_column(row, THUMBS)],
    }


def label_column(row: Row) -> str | None:
    """The column that says whether the row's one completion is good, if there is one."""
    untracked = dict(row)
    for name in THUMBS:
        if name in untracked and _is_label(name, untracked[name]):
            return name
    return None


def _is_label(name: str, value: Any) -> bool:
    if name in ("thumbs", "thumb", "kto_tag"):
        return True
    if name == "feedback" and len(str(value)) < _COMMENT_LENGTH:
        return True
    if name in ("rating", "vote") and re.fullmatch(r"[\d.,]+", str(value)):
        return False  # the number may count stars
    return read_label(value) is not None


def _with_label(turns: list[MessageDict], row: Row) -> Row:
    """A conversation as `messages`, or as an `unpaired` row if its last turn has a label."""
    name = label_column(row)
    if name is None:
        return {"messages": turns}
    if not turns or read_messages(turns[-1:], "messages")[-1].role != "assistant":
        raise UserError(f"has `{name}`, but does not end with the assistant's turn that it judges.")
    return {"prompt": turns[:-1], "completion": turns[-1:], "label": row[name]}


def scored(row: Row) -> Row:
    """Several completions in one row, with scores, or with ranks of which the lowest is the best."""
    completion_columns = numbered(tuple(row), ANSWERS)
    if completion_columns:
        completions, scores = _scored_in_columns(row, completion_columns)
    else:
        completions, scores = _scored_in_lists(row)
    return {"prompt": prompt_in(row), "completions": completions, "scores": scores}


def _scored_in_columns(row: Row, completion_columns: dict[str, str]) -> tuple[list[Any], list[float]]:
    """Columns such as `answer_a` and `score_a` belong together by their suffix."""
    score_columns = numbered(tuple(row), SCORE_STEMS)
    if set(score_columns) != set(completion_columns):
        raise UserError(f"needs one score or rank for each of {', '.join(completion_columns.values())}.")
    completions = []
    scores = []
    for suffix, completion_column in completion_columns.items():
        score_column = score_columns[suffix]
        if is_blank(row[completion_column]) and is_blank(row[score_column]):
            continue
        completions.append(row[completion_column])
        scores.append(_as_score(row[score_column], score_column))
    return completions, scores


def _scored_in_lists(row: Row) -> tuple[list[Any], list[float]]:
    score_column = _required_column(row, SCORE_LISTS)
    completions = structured(row, _required_column(row, COMPLETION_LISTS), list)
    scores = [_as_score(value, score_column) for value in structured(row, score_column, list)]
    return completions, scores


def _as_score(value: Any, column: str) -> float:
    score = number(value, column)
    return -score if column.startswith("rank") else score


def prompt_in(row: Row) -> str | list[MessageDict]:
    """The row's prompt. Plain text stays plain under the name `prompt` alone: a question is a user's turn."""
    name = _prompt_column(row)
    content = read_content(row[name], name)
    if isinstance(content, list):
        turns = row[name] if isinstance(row[name], list) else [message.as_dict() for message in content]
        return _with_system_prompt(turns, row)

    text = _with_context(row, name)
    if not text.strip():
        raise UserError(f"has a blank `{name}`. Where cells are merged, give each row its own copy.")
    if name == "prompt":
        system = read_system_prompt(dict(row))
        if system is None or not needs_system_turn(text, system.text):
            return text
    return _with_system_prompt([{"role": "user", "content": text}], row)


def _prompt_column(row: Row) -> str:
    for name in PROMPTS:
        if name in row and not str(row[name]).isdigit():  # a number may be the prompt's id
            return name
    return _required_column(row, PROMPTS)


def _required_column(row: Row, names: tuple[str, ...]) -> str:
    name = first_of(row, names)
    if name is None:
        raise UserError(f"has no `{names[0]}`. Name its column in the source: columns: {{{names[0]}: yours}}.")
    return name


def _with_context(row: Row, name: str) -> str:
    """The text of the column `name`, followed by any `input` and `context` that it does not quote already."""
    prompt = as_text(row.get(name), name)
    paragraphs = [prompt]
    for context_column in ("input", "context"):
        if context_column == name:
            continue
        context = as_text(row.get(context_column), context_column)
        if len(context) < _SHORT_CONTEXT or context not in prompt:
            paragraphs.append(context)
    return "\n\n".join(text for text in paragraphs if text.strip())


def _with_system_prompt(turns: list[MessageDict], row: Row) -> list[MessageDict]:
    """The turns after the row's system prompt, unless they open with it already."""
    system = read_system_prompt(row)
    if system is None or opens_with_system_prompt(read_messages(turns[:2], "prompt"), system.text):
        return turns
    return [{"role": "system", "content": system.text}, *turns]
