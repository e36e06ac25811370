"""From a row to a group of tokens. Training, scoring and generation all tokenise here, and so agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from alignkit.config.source import Shape
from alignkit.core.errors import UserError
from alignkit.core.groups import Answer, Group, Tokens
from alignkit.data.chat import BREAK, Chat, Rendered, require_prefix
from alignkit.data.shapes import Content, Example, text_of


@dataclass
class Encoder:
    """Turns text into tokens, with no limit on length."""

    tokenizer: PreTrainedTokenizerBase
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    #: Shapes whose every token is scored, prompt and users' turns included.
    scored_whole: Sequence[Shape] = ()
    #: Whether a `text` row is the answer to an empty prompt, so that its first token is written too.
    whole_texts: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self.chat = Chat(self.tokenizer, self.template_defaults)
        # What the tokenizer puts around plain text; a chat template writes its own.
        marked, bare = (self.tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False))
        first = marked.index(bare[0])
        self._opening: Tokens = tuple(marked[:first])
        self._closing: Tokens = tuple(marked[first + len(bare) :])
        start = self.tokenizer.bos_token_id
        self._no_prompt: Tokens = (self.tokenizer.eos_token_id if start is None else start,)

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the tokens, beside the tokenizer."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "tokenizer"}

    def prompt(self, example: Example) -> Tokens:
        """The tokens after which a model writes its answer."""
        return self._prompt_tokens(example) or self._no_prompt

    def group(self, example: Example) -> tuple[Group, bool]:
        """The example's tokens, and whether its text held a control token, which stays text."""
        plain = isinstance(example.prompt, str)
        scores = example.scores or [1.0] * len(example.answers)
        texts = [
            (rendered, score, len(text_of(answer)))
            for answer, score in zip(example.answers, scores, strict=True)
            for rendered in self._render(example, answer)
        ]
        if len(texts) < len(example.answers) or not texts:
            raise UserError("has no answer, or one with no turn of the assistant's. Add one, or remove the row.")
        encoded = [self._encode(rendered.text, plain) for rendered, _, _ in texts]
        lead = texts[0][0].text[: texts[0][0].spans[0][0]]
        if (example.shape == "text" and not self.whole_texts) or example.shape in self.scored_whole:
            boundary = min(len(encoded[0][0]) - 1, 1)  # nothing predicts the first token
        else:
            # A token may merge across the prompt's end in one answer only, so the whole group shares one boundary.
            boundary = len(commonprefix([self._encode(lead, plain)[0], *(tokens for tokens, _ in encoded)]))
            boundary = min(boundary, *(len(tokens) - 1 for tokens, _ in encoded))
        answers = []
        for (rendered, score, characters), (tokens, ends) in zip(texts, encoded, strict=True):
            first, *later = rendered.spans
            # A turn that follows the prompt takes in the prompt's end, where the boundary moved back.
            spans = [(0 if rendered.text[: first[0]] == lead else first[0], first[1]), *later]
            mask = tuple(i for i, end in enumerate(ends[boundary:]) if any(a < end <= b for a, b in spans))
            tokens = tokens[boundary:]
            answers.append(Answer(tokens, None if len(mask) == len(tokens) else mask, score, characters))
        group = Group(encoded[0][0][:boundary] or self._no_prompt, tuple(answers))
        return group, any(BREAK in rendered.text for rendered, _, _ in texts)

    def _prompt_tokens(self, example: Example) -> Tokens:
        if isinstance(example.prompt, str):
            return self._encode(example.prompt, plain=True)[0]
        return self._encode(self.chat.render(example.prompt, example.template_arguments, ask=True), plain=False)[0]

    def _render(self, example: Example, answer: Content) -> list[Rendered]:
        if isinstance(example.prompt, str):
            text = f"{example.prompt}{answer}"
            if not str(answer).endswith(self.tokenizer.eos_token):
                text += self.tokenizer.eos_token
            return [Rendered(text, [(len(example.prompt), len(text))])]
        assert isinstance(answer, list)
        texts = self.chat.turns(example.prompt + answer, len(example.prompt), example.template_arguments)
        if example.shape in self.scored_whole:
            return [replace(texts[-1], spans=[(0, len(texts[-1].text))])]
        if example.shape not in ("messages", "prompt_completion") and len(texts) > 1:
            # An answer that is compared or labelled has one score, so it must be one sequence.
            require_prefix(texts[0].text, texts[1].text, "an answer's first turn", "the whole answer")
        return texts

    def _encode(self, text: str, plain: bool) -> tuple[Tokens, list[int]]:
        """The tokens of `text`, and the character at which each one ends."""
        tokens: list[int] = []
        ends: list[int] = []
        offset = 0
        for piece in text.split(BREAK):
            encoded = self.tokenizer(piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            tokens += encoded["input_ids"]
            ends += [offset + max(end, 1) for _, end in encoded["offset_mapping"]]
            offset += len(piece) + 1
        opening = self._opening if plain and tuple(tokens[: len(self._opening)]) != self._opening else ()
        return (*opening, *tokens), [0] * len(opening) + ends
