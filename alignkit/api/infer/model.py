"""One model, loaded for inference on one device, over a stream of rows."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from torch import Tensor

from alignkit.api.infer.journal import Journal
from alignkit.config import schema
from alignkit.config.schema import ComponentConfig, Model
from alignkit.config.source import DatasetFormat
from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.core.hashing import derive_seed, fingerprint
from alignkit.core.terms import Term, Terms, answers
from alignkit.data.conversation import as_json
from alignkit.data.formats.parsing import COLUMNS, PROMPT_FORMATS, Example, parse_row, prompt_of
from alignkit.data.reading.files import Row
from alignkit.data.sources import DatasetReader, left_out_warnings
from alignkit.data.tally import Tally
from alignkit.decoding.choice import decoder_for
from alignkit.decoding.decoder import Completion, Context, Decoder, Request
from alignkit.decoding.sampler import LocalSampler
from alignkit.distributed.context import default_device
from alignkit.engine.progress_bar import counted
from alignkit.models.classifier import Classifier
from alignkit.models.kinds import kind_of
from alignkit.models.loading import Loader
from alignkit.models.locate import locate
from alignkit.models.policy import answer_logp
from alignkit.models.runner import ModelRunner
from alignkit.models.tokenizer import context_length, load_tokenizer, stop_tokens
from alignkit.rewards.combined import Rewards

logger = logging.getLogger(__name__)
T = TypeVar("T")

SCORED_FORMATS: tuple[DatasetFormat, ...] = ("ranking", "preference", "prompt_completion", "messages", "text")
#: A row's own completions and their scores, of which `generate` has no need.
ANSWER_COLUMNS = frozenset({"scores", *(column for columns in COLUMNS.values() for column in columns)})
#: Rows that are sorted and batched together; memory does not grow past them.
WINDOW = 256


class InferenceModel:
    def __init__(
        self,
        options: Model,
        template_defaults: Mapping[str, Any],
        budget: int | str = "auto",
        beside: "InferenceModel | None" = None,
    ) -> None:
        """It shares the base weights that it has in common with the runner `beside` it."""
        if options.from_config is not None:
            raise UserError("model.from_config: it starts a run from random weights, and is for recipes. Remove it.")
        self.source = locate(options.name, options.revision, options.trust_remote_code)
        self._loader: Loader = beside._loader if beside else Loader(options, default_device())
        self._budget, self._options = budget, options.model_dump(exclude={"name", "revision"})
        tokenizer = load_tokenizer(self.source, options.chat_template)
        self.limit = context_length(self.source, tokenizer)
        self.kind = kind_of(self.source)
        self.renderer = self.kind.inference_renderer(self.source, tokenizer, template_defaults)

    def scores(self, source: DatasetReader, label: str | None = None) -> Iterator[Row]:
        objective = answer_logp
        if not self.source.has_head:
            self.source.require_language_model()
        else:
            self.source.require_head()
            column = self.source.label_index(label, "label=NAME")

            def objective(policy: Any, batch: Batch) -> Terms:
                return {"logp": Term(Classifier.outputs(policy, batch)[:, column], answers)}

        for window in self._windows(source, SCORED_FORMATS, self._group):
            batch = Batch([group for _, (group, _) in window])
            values = batch.split(self.runner.measure(batch, objective)["logp"])
            for (row, (_, is_one_answer)), scores in zip(window, values, strict=True):
                yield row | {"scores": [float(scores.sum())] if is_one_answer else scores.tolist()}

    def generations(
        self,
        source: DatasetReader,
        decoder: Decoder,
        seed: int,
        reward: Rewards | None = None,
        journal: Journal | None = None,
        quiet: bool = False,
    ) -> Iterator[tuple[Row, Completion]]:
        """Answers that the `journal` has are not written again, and it gets the others batch by batch."""
        windows, first = self.prompts(source, decoder, reward, quiet), 0
        if reward is not None:
            self.runner  # noqa: B018 (the policy loads first, so that a reward adapter finds its base weights)
            reward.load(self._loader, self._budget)
        context = replace(self.context, reward=reward)
        sampler = LocalSampler(self.runner, decoder.fitted(self.runner, self.renderer, context), context)
        for window in windows:
            requests = {i: replace(request, seed=derive_seed(seed, i)) for i, (_, request) in enumerate(window, first)}
            done = journal.answers(requests) if journal else {}
            done |= sampler.answer(
                {i: r for i, r in requests.items() if i not in done}, journal.add if journal else None
            )
            yield from ((row, done[i]) for i, (row, _) in enumerate(window, first))
            first += len(window)

    def fingerprint(self, decoder: Decoder, reward: Rewards | None) -> str:
        """Of all that decides the answer to a request."""
        options = type(decoder).__name__, decoder.model_dump(exclude_defaults=True), decoder.inputs, decoder.code
        guide = reward and (reward.fingerprint, reward.code)
        # Without today's date, so that an interrupted call can be finished tomorrow.
        settings = self.renderer.settings | {"template_defaults": self.renderer.template_defaults}
        return fingerprint(self.source.fingerprint, self._options, settings, options, guide)

    def logp(self, batch: Batch) -> Tensor:
        """log p of each answer. [answers]"""
        return self.runner.measure(batch, answer_logp)["logp"].values

    def decoder(self, named: ComponentConfig, section: str = "decoder") -> Decoder:
        if self.kind.gives_scores:
            self.source.require_language_model()
        return decoder_for(named, self.source, self.kind, self.limit, section)

    def guide(self, decoder: Decoder, sources: schema.Rewards | None) -> Rewards | None:
        """The decoder's `reward`, checked."""
        if decoder.guided and not sources:
            raise UserError("reward: this decoder needs one. Set reward=MODEL or reward=file.py:function.")
        if not sources:
            return None
        if not decoder.guided:
            raise UserError("reward: this decoder takes none. Remove it.")
        reward = Rewards(sources, self.source.trust_remote_code)
        reward.refuse_normalised()
        decoder.check_reward(reward, self.context)
        return reward

    def prompts(
        self, source: DatasetReader, decoder: Decoder, reward: Rewards | None = None, quiet: bool = False
    ) -> Iterator[list[tuple[Row, Request]]]:
        """Check every row, and return them in windows. `reward` may read further columns.

        With `quiet`, what does not reach the model is not reported, as it has been before.
        """
        first_plain: list[str] = []

        def request(origin: str, row: Row, example: Example) -> tuple[Request, list[str]]:
            if not first_plain and isinstance(example.prompt, str) and example.format != "text":
                first_plain.extend(self.plain_prompt_warnings(origin, example.prompt))
            return self._request(decoder, origin, row, example)

        read_elsewhere = {*ANSWER_COLUMNS, *decoder.reads, *(reward.columns if reward else ())}
        windows = self._windows(source, PROMPT_FORMATS, request, read_elsewhere, quiet)
        if first_plain and not quiet:
            logger.warning("%s", first_plain[0])
        return windows

    def plain_prompt_warnings(self, origin: str, prompt: str) -> list[str]:
        """A chat model often ends at once on a plain prompt, unless that is written out in its template."""
        if (
            not self.renderer.tokenizer.chat_template
            or not prompt
            or self.renderer.chat.control_tokens.occur_in(prompt)
        ):
            return []
        return [
            f"{origin}: the prompt is plain text, so {self.source} continues it without its chat template, and may "
            'write nothing. To send a chat turn, give the prompt as [{"role": "user", "content": "..."}], or name its '
            "column `instruction`, as with data.rename.prompt=instruction."
        ]

    @cached_property
    def context(self) -> Context:
        return Context(self.renderer.tokenizer, frozenset(stop_tokens(self.source, self.renderer.tokenizer)))

    def unload(self) -> None:
        vars(self).pop("runner", None)
        self._loader.forget()

    @cached_property
    def runner(self) -> ModelRunner:
        return self._loader.alone(self.kind.load(self._loader, self.source), self._budget)

    def _windows(
        self,
        source: DatasetReader,
        shapes: Sequence[DatasetFormat],
        encode: Callable[[str, Row, Example], tuple[T, list[str]]],
        read_elsewhere: Collection[str] = (),
        quiet: bool = False,
    ) -> Iterator[list[tuple[Row, T]]]:
        """`encode` gives a row's tokens with their notes."""

        def encoded(tally: Tally) -> Iterator[tuple[Row, T]]:
            for origin, row in source:
                try:
                    result, notes = encode(origin, row, parse_row(row, source.formats(shapes)))
                except UserError as error:
                    raise UserError(f"{origin}: {error}") from None
                tally.add(origin, None, notes)
                yield row, result

        # A first pass finds every bad row before weights load. Keeping its tokens would take memory for every row.
        tally = Tally()
        total = sum(1 for _ in encoded(tally))
        if not total:
            raise UserError(f"{source.label} has no rows.")
        if not quiet:
            for warning in (
                *left_out_warnings(source),
                *source.column_warnings(shapes, read_elsewhere),
                *tally.warnings(),
            ):
                logger.warning("%s", warning)
        rows = encoded(Tally())
        return counted(iter(lambda: list(islice(rows, WINDOW)), []), total)

    def _group(self, origin: str, row: Row, example: Example) -> tuple[tuple[Group, bool], list[str]]:
        """The row's group, and whether it is one answer, which a template may have cut into several sequences."""
        group, notes = self.renderer.group(replace(example, scores=None), self.limit)
        self._require_room(max(map(len, group.sequences)))
        return (group, len(example.answers) == 1), notes

    def _request(self, decoder: Decoder, origin: str, row: Row, example: Example) -> tuple[Request, list[str]]:
        example = prompt_of(example)
        group, notes = self.renderer.prompt_group(example, self.limit)
        self._require_room(len(group.prompt) + 1)
        request = Request(group.prompt, 0, self.limit, row | {"prompt": as_json(example.prompt)}, origin)
        decoder.check_request(self.context, request)
        return request, notes

    def _require_room(self, tokens: int) -> None:
        if self.limit and tokens > self.limit:
            raise UserError(
                f"needs {tokens} tokens or more, and the model's context has {self.limit}. Shorten or remove it."
            )
