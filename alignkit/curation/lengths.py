"""How long rows are: in words, or in a model's tokens as training would cut them."""

from collections.abc import Mapping, Sequence

import numpy as np

from alignkit.config.preparation import Audit
from alignkit.config.schema import Data
from alignkit.curation.ledger import Ledger
from alignkit.curation.outputs import as_row
from alignkit.curation.records import Record, whole_text
from alignkit.data.reasons import UNUSED_KEY

#: Tokens of a row that are counted. Counting all of a huge row would take gigabytes.
MOST_COUNTED = 1 << 17
PERCENTILES = {"min": 0, "median": 50, "p95": 95, "max": 100}


class Ruler:
    unit = "words"
    control_tokens: Sequence[str] = ()

    def measure(self, rows: Sequence[Record], ledger: Ledger) -> dict[str, dict[str, int]]:
        sizes = [self._sizes(row, ledger) for row in rows]
        lengths: Mapping[str, list[int]] = {
            "prompt": [prompt for prompt, _ in sizes],
            "answer": [answer for _, answers in sizes for answer in answers],
            "both": [prompt + answer for prompt, answers in sizes for answer in answers],
        }
        return {
            name: {title: round(np.percentile(values, place)) for title, place in PERCENTILES.items()}
            for name, values in lengths.items()
            if values
        }

    def _sizes(self, row: Record, ledger: Ledger) -> tuple[int, list[int]]:
        prompt, *answers = (len(whole_text(text).split()) for text in (row.example.prompt, *row.example.answers))
        return prompt, answers


class TokenRuler(Ruler):
    """It imports transformers, which an audit without a model does not wait for."""

    def __init__(self, options: Audit) -> None:
        from alignkit.data.rendering.renderer import Renderer
        from alignkit.models.locate import locate
        from alignkit.models.tokenizer import context_length, load_tokenizer

        assert options.model is not None
        files = locate(options.model.name, options.model.revision, options.model.trust_remote_code)
        tokenizer = load_tokenizer(files, options.model.chat_template)
        usual = Data.model_fields["max_length"].default
        self._limit = options.max_length or min(usual, context_length(files, tokenizer) or usual)
        self._renderer, self.unit = Renderer(tokenizer), f"tokens, with a limit of {self._limit}"
        self.control_tokens = self._renderer.chat.control_tokens.texts
        self._unused_keys: set[str] = set()

    def _sizes(self, row: Record, ledger: Ledger) -> tuple[int, list[int]]:
        from alignkit.data.selection import Dropped, RowNeeds, Selector

        shape = row.example.format
        needs = RowNeeds((shape,), "compared" if shape == "preference" else "all")
        try:
            _, notes = Selector(self._renderer, needs, self._limit)(row.origin, as_row(row, chat=False))
        except Dropped as reason:
            notes = [str(reason)]
        for note in notes:
            if note.startswith(UNUSED_KEY):
                if note not in self._unused_keys:
                    ledger.note(row.origin, "unused_keys", note.removeprefix(UNUSED_KEY))
                self._unused_keys.add(note)
            elif note not in ("control_token", "no_prompt"):
                ledger.note(row.origin, note, text="".join(row.user_turns[-1:]))
        if not row.example.answers:
            return len(self._renderer.prompt(row.example, MOST_COUNTED)), []
        group, _ = self._renderer.group(row.example, MOST_COUNTED)
        return len(group.prompt), [len(answer.tokens) for answer in group.answers]
