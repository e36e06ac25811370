"""Find out whether release 0.1.0 made other tokens of a run's rows than this release does.

Later releases store a fingerprint of a run's tokens. Release 0.1.0 did not, so its reading and rendering are restated
here, as far as they differ. Nothing is ever trained on what this module renders.

It is used only to resume an unfinished run whose record has no `tokens`. Delete it when runs that release 0.1.0 began
no longer need to be resumed.
"""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.data.conversation import Content, Message
from alignkit.data.first_release_turns import has_other_turns
from alignkit.data.formats.columns import Row, normal, read_label
from alignkit.data.formats.parsing import Example, parse_row
from alignkit.data.reading.cells import structured
from alignkit.data.reading.files import suffix_of
from alignkit.data.rendering.classifier_renderer import ClassifierRenderer
from alignkit.data.rendering.control_tokens import BREAK
from alignkit.data.rendering.renderer import Renderer
from alignkit.data.selection import Dropped, Selector
from alignkit.data.sources import DatasetReader

#: The values of `label` that release 0.1.0 understood. Today more spellings are read.
_LABELS = {
    *("true", "1", "1.0", "+1", "yes", "up", "thumbs_up", "thumbsup", "👍", "good", "like", "positive", "helpful"),
    *("false", "0", "0.0", "-1", "no", "down", "thumbs_down", "thumbsdown", "👎", "bad", "dislike", "negative"),
    *("unhelpful", "not_helpful"),
}

#: A sequence's tokens, and the indices of those that are trained, or None if the indices are not compared.
Rendering = tuple[list[int], list[int] | None]
#: The start and stop of a trained turn in a text, in characters.
Span = tuple[int, int]


def first_changed_row(sources: Sequence[DatasetReader], selector: Selector) -> str | None:
    """The origin of the first row that gave other tokens in release 0.1.0, or None if all are the same."""
    for source in sources:
        for path in source.files:
            if suffix_of(path) == ".xlsx" and _has_reinterpreted_cells(path):
                return f"the formatted or merged cells of {path}"
        for item in source.converted(source.raw()):
            if item.reason in ("repeated_header", "empty_prompt"):
                return item.origin
            if item.reason is None and _has_changed(item.row, source, selector):
                return item.origin
    return None


def _has_reinterpreted_cells(path: Path) -> bool:
    """Whether a workbook is read differently today. Release 0.1.0 read a cell's stored value, not its shown text."""
    from openpyxl import load_workbook  # slow to import

    for sheet in load_workbook(path, data_only=True).worksheets:
        if sheet.merged_cells.ranges:
            return True
        for cells in sheet.iter_rows():
            if any(map(_is_reinterpreted, cells)):
                return True
    return False


def _is_reinterpreted(cell: Any) -> bool:
    if cell.value is None:
        return False
    if cell.data_type == "e":  # an error, such as #N/A
        return True
    if isinstance(cell.value, str):
        return "_x00" in cell.value  # Excel's escape for a control character
    return bool(cell.number_format != "General")


def _has_changed(row: Row, source: DatasetReader, selector: Selector) -> bool:
    parsed = parse_row(row, source.formats(selector.needs.shapes))
    if _was_read_differently(row, parsed, selector):
        return True
    if has_other_turns(row, parsed, source.column_use, uses_completions=selector.needs.answers != "none"):
        return True
    try:
        example = selector.example(row, source.format)
    except Dropped as reason:
        return str(reason) == "empty_prompt"  # release 0.1.0 dropped rows for all other reasons too
    renderer = selector.renderer
    if isinstance(example.prompt, str):
        return any(_had_two_end_tokens(str(completion), renderer) for completion in example.answers)
    if not renderer.tokenizer.chat_template:
        return False  # a classifier reads the turns as plain text
    group, _ = renderer.group(example) if example.answers else renderer.prompt_group(example)
    try:
        before = _FirstRenderer(renderer, row).render(example)
    except UserError:
        return True
    return not _is_same(before, group)


def _had_two_end_tokens(completion: str, renderer: Renderer) -> bool:
    """Release 0.1.0 added EOS to plain text even if that ended in the template's own end token."""
    return renderer.chat.control_tokens.is_ended(completion) and not completion.endswith(renderer.tokenizer.eos_token)


def _messages_in(contents: Sequence[Content]) -> list[Message]:
    messages = []
    for content in contents:
        if isinstance(content, list):
            messages += content
    return messages


def _was_read_differently(row: Row, example: Example, selector: Selector) -> bool:
    """Whether the row has something that release 0.1.0 ignored."""
    messages = _messages_in([example.prompt, *example.answers])
    if any(message.role == "system" and message.original is None for message in messages):
        return True  # it comes from a column
    if read_label(row.get("label")) is not None and normal(str(row["label"])[:40]) not in _LABELS:
        return True
    trains_completions = selector.needs.answers != "none"
    if "messages" in example.columns and example.format != "messages" and (trains_completions or "chosen" in row):
        return True  # `messages` is the prompt of a completion in another column
    turns = _messages_in(example.answers)
    if trains_completions and any(message.role == "assistant" and message.train is False for message in turns):
        return True  # a turn is marked as context
    if "conversations" not in row:
        return False
    # Of a ShareGPT turn, it kept the role and the text.
    has_calls = any("tool_calls" in turn for turn in structured(row, "conversations", list))
    return has_calls or any(message.reasoning for message in messages)


def _is_same(before: list[Rendering], group: Group) -> bool:
    if not group.answers:
        prompt_tokens, _ = before[0]
        return prompt_tokens == list(group.prompt)
    if len(before) != len(group.answers):
        return False
    for (tokens, trained), completion, sequence in zip(before, group.answers, group.sequences, strict=True):
        trained_now = [len(group.prompt) + index for index in completion.scored]
        if tokens != list(sequence) or trained not in (None, trained_now):
            return False
    return True


class _FirstRenderer:
    """Renders as release 0.1.0 did: the template gets each message as the row spells it, with no special token."""

    def __init__(self, renderer: Renderer, row: Row) -> None:
        self._renderer = renderer
        self._tokenizer = renderer.tokenizer
        added = self._tokenizer.added_tokens_decoder.values()
        special = [re.escape(token.content) for token in added if token.special and len(token.content) > 1]
        self._special = re.compile("|".join(special) or "(?!)")
        self._arguments = structured(row, "chat_template_kwargs", dict)
        tools = structured(row, "tools", list)
        if tools:
            self._arguments = self._arguments | {"tools": tools}

    def render(self, example: Example) -> list[Rendering]:
        """The example's sequences. Raises `UserError` if the result cannot be the same as today's."""
        prompt = self._spelt(example.prompt)
        if not example.answers:
            return [self._tokens(self._text(prompt, add_generation_prompt=True), None)]
        conversations = [prompt + self._spelt(completion) for completion in example.answers]
        if isinstance(self._renderer, ClassifierRenderer):
            return [self._tokens(self._text(messages), None) for messages in conversations]
        texts_by_conversation = [self._texts_with_spans(messages, len(prompt)) for messages in conversations]
        if example.format in self._renderer.scored_whole:
            last_texts = [texts[-1] for texts in texts_by_conversation]
            return [self._tokens(text, None) for text, _ in last_texts]

        texts = list(chain.from_iterable(texts_by_conversation))
        renderings = [self._tokens(text, spans) for text, spans in texts]
        first_text, first_spans = texts[0]
        prompt_end, _ = first_spans[0]
        prompt_tokens, _ = self._tokens(first_text[:prompt_end], None)
        if any(tokens[: len(prompt_tokens)] != prompt_tokens for tokens, _ in renderings):
            raise UserError("it trained the end of the generation prompt.")
        return renderings

    def _texts_with_spans(self, messages: list[Row], first: int) -> list[tuple[str, list[Span]]]:
        """The texts that train the assistant's turns from the index `first` on, each with the spans of its turns."""
        texts: list[tuple[str, list[Span]]] = []
        for index in range(max(first, 1), len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            prompt = self._text(messages[:index], add_generation_prompt=True)
            text = self._text(messages[: index + 1])
            eos = self._tokenizer.eos_token
            if self._renderer.chat.control_tokens.end_of_turn is None and not text.rstrip().endswith(eos):
                text += eos
            spans = [(len(prompt), len(text))]
            if texts:
                previous_text, previous_spans = texts[-1]
                if prompt.startswith(previous_text):  # the template has rewritten nothing, so one text trains both
                    texts.pop()
                    spans = previous_spans + spans
            texts.append((text, spans))
        return texts

    def _spelt(self, content: Content) -> list[Row]:
        assert isinstance(content, list)
        return [self._defuse(_as_spelt(message)) for message in content]

    def _defuse(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {key: self._defuse(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defuse(item) for item in value]
        return value

    def _text(self, messages: list[Row], add_generation_prompt: bool = False) -> str:
        template = self._renderer.chat.template
        return template.render(messages, self._arguments, add_generation_prompt=add_generation_prompt)

    def _tokens(self, text: str, spans: list[Span] | None) -> Rendering:
        tokens: list[int] = []
        ends: list[int] = []
        offset = 0
        for piece in text.split(BREAK):
            encoded = self._tokenizer(piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            tokens += encoded["input_ids"]
            ends += [offset + max(end, 1) for _, end in encoded["offset_mapping"]]
            offset += len(piece) + len(BREAK)
        if spans is None:
            return tokens, None
        trained = []
        for index, end in enumerate(ends):
            if any(start < end <= stop for start, stop in spans):
                trained.append(index)
        return tokens, trained


def _as_spelt(message: Message) -> Row:
    return {**(message.original or {"role": message.role}), "content": message.content}
