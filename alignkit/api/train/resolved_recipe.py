"""A recipe with every default filled in, and checked as far as that goes without weights."""

from collections.abc import Collection
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from torch import nn

from alignkit.api.train.held_out import HeldOut
from alignkit.config.schema import ComponentConfig, Lora, MethodDecoder, Recipe
from alignkit.core.errors import UserError, require, suggest
from alignkit.core.user_code import is_named
from alignkit.data.formats.parsing import COLUMNS
from alignkit.data.rendering.renderer import Renderer
from alignkit.data.rendering.template import DATE_KEY
from alignkit.data.selection import Selector
from alignkit.data.sources import DatasetReader
from alignkit.decoding import DECODERS
from alignkit.decoding.choice import named_for
from alignkit.decoding.decoder import Context, Decoder
from alignkit.engine.evaluator import OWN_METRICS
from alignkit.evaluation.metrics import METRICS, implied_metrics
from alignkit.methods import METHODS
from alignkit.models import adapters
from alignkit.models.fresh import fresh_model
from alignkit.models.locate import RUN_RECORD, ModelSource, locate, run_record
from alignkit.models.meta import meta_model
from alignkit.models.tokenizer import (
    classifier_renderer,
    context_length,
    give_end_token,
    load_tokenizer,
    mark_scorer,
    stop_tokens,
    untrained_tokens,
)
from alignkit.research.diffusion.denoiser import Denoiser, DiffusionConfig
from alignkit.research.diffusion.methods.base import DiffusionMethod
from alignkit.research.diffusion.report_sample import new_design
from alignkit.research.gan.components import Adversary
from alignkit.research.retrieval.component import Retrieval
from alignkit.research.retrieval.prompts import Retrieving
from alignkit.rollouts.component import Online


class ResolvedRecipe:
    def __init__(self, recipe: Recipe, today: str | None = None) -> None:
        #: The recipe as it was given.
        self.given_recipe = recipe
        #: The date that chat templates get. A resumed run keeps the day on which it began.
        self.today = today or _day_begun_on(recipe)
        self.template_defaults = {DATE_KEY: self.today} | recipe.data.chat_template_kwargs
        self.method = METHODS.resolve(recipe.method.name).parse(recipe.method.options, "method")
        _check_trackers(recipe.train.report_to)
        if recipe.model.quantization:
            require("bitsandbytes", "quantization", "model.quantization")
        self.files = self._starting_files(recipe)
        self.tokenizer = load_tokenizer(self.files, recipe.model.chat_template)
        self.method.check_backbone(self.files, context_length(self.files, self.tokenizer))
        if self.method.denoises or self.method.trains_encoder:
            give_end_token(self.tokenizer)
        mark_scorer(self.tokenizer, self.method.trains_classifier and self.method.scores_prefixes)
        #: The model that the decoder runs on, and whose tokens the rows are kept in.
        self.writer, tokenizer = self.files, self.tokenizer
        if other := self.method.other_writer:
            self.writer = locate(other, trust_remote_code=recipe.model.trust_remote_code)
            self.writer.require_language_model()
            tokenizer = load_tokenizer(self.writer)
            if not tokenizer.chat_template:
                tokenizer = load_tokenizer(self.writer, recipe.model.chat_template)
        self.context = Context(tokenizer, frozenset(stop_tokens(self.writer, tokenizer)))
        named, self.decoder = self._decoder(recipe)
        if recipe.reward and not self.method.online:
            raise UserError(
                f"reward: `{recipe.method.name}` has no use for one. Remove it, or set eval.reward instead."
            )
        self.online: Online | None = None
        if self.decoder and self.method.online:
            self.online = Online(recipe, self.method, self.decoder, self.tokenizer, self.today)
        self.recipe: Recipe = _updated(
            recipe,
            method=ComponentConfig(name=recipe.method.name, **self.method.model_dump()),
            model=_updated(recipe.model, lora=self._lora(recipe.model.lora)),
            data=_updated(recipe.data, max_length=self._max_length(recipe)),
            train=_updated(recipe.train, learning_rate=self._learning_rate(recipe)),
            decoder=named,
        )
        rival, prefixes = self.method.needed_rival, self.method.scores_prefixes
        self.adversary = (
            Adversary(rival, prefixes, self.recipe, self.files, self.tokenizer, self.today) if rival else None
        )
        self.design: DiffusionConfig | None = None
        if isinstance(self.method, DiffusionMethod):
            self.design = new_design(self.method, self.recipe, self.files, self.tokenizer)
            evaluation = _updated(recipe.eval, decoder=named_for(recipe.eval.decoder, self.design))
            if recipe.eval.metrics is None and recipe.data.eval and self.method.has_bound:
                evaluation = _updated(evaluation, metrics=["perplexity_bound"])
            self.recipe = _updated(self.recipe, eval=evaluation)
        self.retrieval = Retrieval(self.method, self.files) if isinstance(self.method, Retrieving) else None
        if self.retrieval:
            evaluation = _updated(recipe.eval, decoder=self.retrieval.decoder(recipe.eval.decoder))
            self.recipe = _updated(self.recipe, eval=evaluation)
        self._check_evaluation()

    @cached_property
    def sources(self) -> dict[str, list[DatasetReader]]:
        """By the recipe's key: `train`, and `eval` if there is one."""
        data, shapes = self.recipe.data, self.method.rows.shapes
        named = {"train": (data.train, "train"), "eval": (data.eval or [], "test")}
        for key, (sources, _) in named.items():
            if unusable := [source.format for source in sources if source.format in set(COLUMNS) - set(shapes)]:
                raise UserError(
                    f"data.{key}: `{self.recipe.method.name}` takes no {unusable[0]} rows. {suggest('', shapes)}"
                )
        compares = self.method.rows.answers == "compared"
        return {
            key: [DatasetReader(s, split, compares) for s in sources]
            for key, (sources, split) in named.items()
            if sources
        }

    @cached_property
    def renderer(self) -> Renderer:
        """The trained model's."""
        defaults = self.template_defaults
        if self.method.trains_classifier:
            return classifier_renderer(self.files, self.tokenizer, defaults, flatten=self.method.writes)
        return Renderer(
            self.tokenizer,
            defaults,
            self.method.rows.scored_whole,
            whole_texts=self.method.denoises or self.method.trains_encoder,
        )

    @cached_property
    def selector(self) -> Selector:
        data = self.recipe.data
        renderer = (
            Renderer(self.context.tokenizer, self.template_defaults) if self.method.other_writer else self.renderer
        )
        cut_prompts = data.long_prompts == "cut"
        return Selector(renderer, self.method.rows, data.max_length, cut_prompts, self._columns_read_elsewhere)

    @property
    def _columns_read_elsewhere(self) -> frozenset[str]:
        """The columns that reward functions, the decoder or a retriever read."""
        columns = set(self.decoder.reads if self.decoder else ())
        if self.online:
            columns |= self.online.rewards.columns
        if self.retrieval:
            columns.add("query")
        return frozenset(columns)

    def require_columns(self, columns: Collection[str], where: str) -> None:
        """Refuse the rows called `where`, which have `columns`, if a reward function needs another one."""
        if self.online:
            self.online.rewards.require_columns(columns, where)

    @cached_property
    def held_out(self) -> HeldOut | None:
        """The recipe's metrics that are not the method's own. Asking for it checks them."""
        names = [*(self.recipe.eval.metrics or ()), *implied_metrics(self.recipe.eval)]
        if others := [name for name in dict.fromkeys(names) if name not in self.method.metrics]:
            writes = None if self.method.trains_classifier else self.context
            return HeldOut(others, self.recipe, self.sources["eval"], self.renderer, writes, self.files, self.design)
        return None

    @property
    def networks(self) -> list[ModelSource]:
        """The trained model and its companions."""
        online = [*self.online.rewards.models.values(), self.online.critic_start] if self.online else []
        return [self.files, *filter(None, online), *[self.writer] * bool(self.method.other_writer)]

    @property
    def models(self) -> list[ModelSource]:
        """Those, a discriminator or a query encoder, and evaluation's."""
        rivals = [part.files for part in (self.adversary, self.retrieval) if part]
        return [*self.networks, *rivals, *(self.held_out.models if self.held_out else ())]

    @property
    def keeps_start(self) -> bool:
        """Whether it needs a frozen copy of the model: new text needs its scores long after the weights have moved."""
        evaluates_kl = self.held_out is not None and (self.held_out.needs_reference or self.method.online)
        asks_later = self.method.needs_reference or evaluates_kl
        return asks_later and self.recipe.model.lora is None

    def new_tokens(self, used: set[int]) -> list[int]:
        """The embedding rows that the adapter must train, among the tokens that the rows are seen to use."""
        if max(used) >= self.writer.config.get_text_config().vocab_size:
            raise UserError(
                f"{self.writer.base}: its tokenizer has more tokens than its embedding has rows. Resize it."
            )
        if self.method.trains_classifier or self.method.trains_encoder or not self.recipe.model.lora:
            return []  # a classifier only reads them, and its adapter can learn what they mean
        tokens = [token for token in untrained_tokens(self.files, self.tokenizer) if token in used]
        if tokens and self.files.adapter:
            raise UserError(
                f"model.chat_template uses {self._names(tokens)}, which neither the model nor the continued adapter "
                "was trained on. Keep the adapter's template, or set model.lora=null to train all weights."
            )
        return tokens

    def meta_model(self, new_tokens: list[int]) -> nn.Module:
        model = meta_model(self.files, self.recipe.model.lora, self.method.trains_classifier, new_tokens)
        with torch.device("meta"):
            if self.design:
                model.added = nn.ModuleDict(self.design.process.parts(Denoiser(model, torch.float32), ()))
        return model

    def trained_weights(self, new_tokens: list[int]) -> str:
        parameters = list(self.meta_model(new_tokens).parameters())
        trained, frozen = (sum(p.numel() for p in parameters if p.requires_grad == state) for state in (True, False))
        if not self.recipe.model.lora:
            return f"all {trained:,} weights"
        rows = f", with the embeddings of {self._names(new_tokens)}" if new_tokens else ""
        return f"{trained:,} {'LoRA and added' if self.design else 'LoRA'} weights beside {frozen:,} frozen ones{rows}"

    def metrics(self, has_pairs: bool) -> list[str]:
        """The method's own metrics to report, given whether the held-out rows make pairs."""
        named = self.recipe.eval.metrics and [name for name in self.recipe.eval.metrics if name in self.method.metrics]
        if has_pairs or "preference_accuracy" not in self.method.metrics:
            return list(self.method.metrics) if named is None else named
        if named:
            raise UserError(f"eval.metrics: {named[0]} needs pairs, and data.eval has none. Give it pairs.")
        return []

    def _starting_files(self, recipe: Recipe) -> ModelSource:
        model = recipe.model
        files = locate(model.name, model.revision or _commit_begun_on(recipe), model.trust_remote_code)
        if model.from_config is None:
            return files
        return fresh_model(
            files, model.from_config, recipe.train.seed, [DatasetReader(s, "train") for s in recipe.data.train]
        )

    def _names(self, tokens: list[int]) -> str:
        return ", ".join(self.tokenizer.convert_ids_to_tokens(tokens))

    def _decoder(self, recipe: Recipe) -> tuple[MethodDecoder | None, Decoder | None]:
        """The recipe's over the method's defaults: as the saved recipe has it, and parsed."""
        method, default, asked = recipe.method.name, self.method.default_decoder, recipe.decoder or MethodDecoder()
        if default is None or not self.method.writes:
            if recipe.decoder:
                raise UserError(f"decoder: `{method}` samples no answers. Remove it, or set eval.decoder instead.")
            return None, None
        name = asked.name or default.name
        kind = DECODERS.resolve(name)
        if name not in (self.method.decoders or [name] * (kind.trains and not kind.guided)):
            allowed = "`, `".join(self.method.decoders or [default.name])
            raise UserError(f"decoder.name: `{method}` cannot train with `{name}`. Use `{allowed}`.")
        defaults = {key: value for key, value in default.options.items() if key in kind.model_fields}
        decoder = kind.parse(defaults | asked.options, "decoder").suited(None, None).for_model(self.writer)
        self.method.check(decoder)
        return MethodDecoder(name=name, **decoder.model_dump()), decoder

    def _learning_rate(self, recipe: Recipe) -> float:
        rate = recipe.train.learning_rate
        return self.method.learning_rates[recipe.model.lora is None] if rate is None else rate

    def _max_length(self, recipe: Recipe) -> int:
        length, limit = recipe.data.max_length, context_length(self.writer, self.context.tokenizer)
        if self.method.trains_encoder:
            return length
        if limit and length > limit and "max_length" in recipe.data.model_fields_set:
            raise UserError(f"data.max_length: {length} is past the model's context. Set it to {limit} or less.")
        return min(length, limit or length)

    def _lora(self, asked: Lora | None) -> Lora | None:
        """A continued adapter keeps its shape."""
        if asked is None or self.files.adapter is None:
            return asked
        own = adapters.settings_of(self.files.adapter)
        for key in asked.model_fields_set:
            wanted, actual = getattr(asked, key), getattr(own, key)
            same = sorted(wanted) == sorted(actual or []) if isinstance(wanted, list) else wanted == actual
            if not same and wanted != "all-linear":  # PEFT saves that as the names that it stood for
                raise UserError(f"model.lora.{key}: the continued adapter has {actual}, not {wanted}. Remove the key.")
        return own

    def _check_evaluation(self) -> None:
        recipe = self.recipe
        for name in (name for name in recipe.eval.metrics or () if not is_named(name)):
            if name not in METRICS | OWN_METRICS:
                raise UserError(f"eval.metrics: unknown metric `{name}`. {suggest(name, METRICS | OWN_METRICS)}")
            if name not in (*METRICS, *self.method.metrics):
                raise UserError(f"eval.metrics: `{recipe.method.name}` has no {name}. Remove it.")
        if self.method.trains_encoder and (recipe.eval.metrics or implied_metrics(recipe.eval)):
            raise UserError("eval: this model answers only from an index of its own. Use `alignkit eval` afterwards.")
        if "reward" in self.method.metrics and recipe.eval.reward:
            raise UserError("eval.reward: the metric `reward` is this method's own reward. Set eval.judge instead.")
        asked = recipe.eval.metrics or implied_metrics(recipe.eval)
        if not recipe.data.eval and (asked or recipe.train.eval_steps or recipe.train.eval_on_start):
            raise UserError("data.eval: the recipe asks for evaluation but has no held-out rows. Name a source.")


def _commit_begun_on(recipe: Recipe) -> str | None:
    """A run stays with its model when the Hub's branch moves on."""
    record = run_record(Path(recipe.output_dir).expanduser())
    began = record.get("recipe", {}).get("model", {})
    return record.get("commit") if (began.get("name"), began.get("revision")) == (recipe.model.name, None) else None


def _day_begun_on(recipe: Recipe) -> str:
    """Release 0.1.0 recorded no date. It took the day of each start, which is when it wrote the run's record."""
    folder = Path(recipe.output_dir).expanduser()
    if not (record := run_record(folder)):
        return date.today().isoformat()
    return str(record.get("date") or date.fromtimestamp((folder / RUN_RECORD).stat().st_mtime))


def _updated(options: Any, **values: Any) -> Any:
    return options.model_copy(update=values)


def _check_trackers(names: list[str]) -> None:
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"train.report_to: unknown tracker `{name}`. {suggest(name, LOGGER_TYPE_TO_CLASS)}")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"train.report_to: {name} is not installed. Run: pip install {name}")
