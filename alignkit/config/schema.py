"""The keys that all recipes share. A method's and a decoder's own options sit in their files."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from alignkit.config.fields import HUB_ID, IN_MEMORY, Decay, Location, OneOrMore, Share, TokenBudget, as_list, either
from alignkit.config.options import Options
from alignkit.config.source import Source, Sources
from alignkit.core.errors import UserError


class ComponentConfig(Options):
    """A method or decoder with its options, which its own class validates."""

    model_config = ConfigDict(extra="allow")

    name: str

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Lora(Options):
    """PEFT's `LoraConfig`, under its names."""

    r: PositiveInt = 16
    """The adapter's rank."""
    lora_alpha: PositiveInt = 32
    """The adapter's output is scaled by `lora_alpha / r`."""
    target_modules: Annotated[str | list[str], either("a name or a list of names")] = "all-linear"
    """Module names, a regular expression, or `all-linear` for every linear layer but the head."""
    lora_dropout: Decay = 0.0
    """Dropout on the adapter's input. Above 0, the result depends on micro-batches and processes."""
    use_rslora: bool = False
    """Scale by `lora_alpha / sqrt(r)` instead."""
    use_dora: bool = False
    """Learn each weight's magnitude apart from its direction (DoRA)."""
    modules_to_save: list[str] | None = None
    """Modules that are trained in full and saved with the adapter."""


class Model(Options):
    name: Location
    """A Hub id, a model folder, an adapter folder or a run folder. An adapter is trained further."""
    revision: str | None = None
    """The Hub branch, tag or commit."""
    from_config: dict[str, Any] | None = None
    """In a recipe: start from random weights, with these changes to the named model's config. With `vocab_size`, its
    tokenizer is trained anew on `data.train`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it, and float32 elsewhere. Trained weights stay in float32."""
    quantization: Literal["nf4", "int8"] | None = None
    """Quantise the frozen weights with bitsandbytes (QLoRA)."""
    lora: Lora | None = Lora()
    """The adapter; `null` trains all weights."""
    chat_template: str | None = None
    """Jinja text, a `.jinja` file, a model to copy it from, or `training` for TRL's variant of the model's own."""
    trust_remote_code: bool = False
    """Run code from the model's repository."""

    @model_validator(mode="after")
    def _lora_suits_the_weights(self) -> Self:
        if self.quantization and self.lora is None:
            raise ValueError("quantised weights cannot be trained. Set model.lora, or model.quantization to null.")
        if self.from_config is not None and self.lora is not None:
            raise ValueError("the random weights of from_config must all be trained. Set model.lora to null.")
        return self


class Data(Options):
    train: Sources
    """A source, or a list of sources that are mixed."""
    eval: Sources | None = None
    """Held-out rows, evaluated at the end and every `train.eval_steps`."""
    max_length: Annotated[int, Field(ge=2)] = 1024
    """Tokens of prompt plus answer; a longer answer is cut. The default shrinks to the model's context."""
    long_prompts: Literal["drop", "cut"] = "drop"
    """When the prompt alone fills `max_length`: drop the row, or cut the oldest turns of its conversation."""
    max_dropped: Share = 0.5
    """Refuse to train if a larger share of the rows is dropped."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template; a row's own `chat_template_kwargs` win. A template that writes today's date gets
    `template_date`, by default the day on which the run began."""
    allow_changed_tokens: bool = False
    """Resume a run although its rows now give other tokens than when it began, as they may after an upgrade."""
    num_proc: PositiveInt | None = None
    """Processes that tokenise: by default one a core, up to 16."""

    def max_length_within(self, context_length: int | None) -> int:
        """`max_length` for a model with this context: the default shrinks to fit, and a larger value is refused."""
        if not context_length or self.max_length <= context_length:
            return self.max_length
        if "max_length" in self.model_fields_set:
            raise UserError(
                f"data.max_length: {self.max_length} is past the model's context. Set it to {context_length} or less."
            )
        return context_length


class Train(Options):
    """Names and meanings are `TrainingArguments`', except that every `*_steps` counts rounds."""

    learning_rate: NonNegativeFloat | None = None
    """The peak rate. The default depends on the method and on LoRA."""
    global_batch_size: PositiveInt = 16
    """Rows a round, over all processes; for online methods, prompts."""
    micro_batch_tokens: TokenBudget = "auto"
    """Tokens a forward pass; a larger row goes alone. It changes speed and memory only."""
    num_train_epochs: PositiveFloat = 1.0
    """Passes over the data."""
    max_steps: PositiveInt | None = None
    """Rounds to train; it takes the place of `num_train_epochs`."""
    optim: Literal["adamw_torch", "sgd"] = "adamw_torch"
    """The optimizer."""
    weight_decay: NonNegativeFloat = 0.0
    """Applied to matrices, not to biases and norms."""
    adam_beta1: Decay = 0.9
    """Decay of AdamW's first moment."""
    adam_beta2: Decay = 0.999
    """Decay of AdamW's second moment."""
    adam_epsilon: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"] = "linear"
    """The learning rate's schedule."""
    warmup_steps: NonNegativeFloat = 0
    """Rounds of warm-up or, below 1, their share of the run."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass: far less memory for more time."""
    eval_steps: PositiveInt | None = None
    """Rounds between evaluations."""
    eval_on_start: bool = False
    """Evaluate before the first round too."""
    save_steps: PositiveInt = 100
    """Rounds between checkpoints. The last round always has one."""
    save_minutes: PositiveFloat | None = None
    """Also save after the first round that ends this long after the last checkpoint."""
    save_total_limit: PositiveInt | None = 2
    """Checkpoints to keep; `null` keeps all."""
    report_to: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Accelerate's trackers, such as `tensorboard` or `wandb`."""
    seed: int = 0
    """Decides the order of the rows, the adapter's start and every sample."""

    @field_validator("report_to")
    @classmethod
    def _none_is_no_tracker(cls, names: list[str]) -> list[str]:
        return [name for name in names if name != "none"]

    @model_validator(mode="after")
    def _constant_has_no_warmup(self) -> Self:
        if self.warmup_steps and self.lr_scheduler_type == "constant":
            raise ValueError("the `constant` schedule ignores warmup_steps. Use `constant_with_warmup`.")
        return self


class Hub(Options):
    repo_id: str | None = None
    """The repository, as `owner/name`, to which the finished run is pushed."""
    private: bool = True
    """Whether a new repository is private. One that is public already is refused unless this is false."""
    merged: bool = False
    """Push a plain model with the adapter merged into it."""
    base_model: str | None = None
    """The Hub id of the base model, if the run trains on a local copy of it."""
    license: str | None = None
    """The Hub's name for the licence, such as `apache-2.0`; by default, the base model's."""

    @field_validator("repo_id", "base_model")
    @classmethod
    def _is_hub_id(cls, name: str | None) -> str | None:
        if name is not None and not HUB_ID.fullmatch(name):
            raise ValueError(f"should have the form owner/name, of letters, digits and . _ -, not {name!r}.")
        return name


class Reward(Options):
    source: Any
    """A reward model's run, folder or Hub id; `file.py:function`; or `module:function`. In Python, also a callable."""
    weight: float = 1.0
    """Its factor in the sum of the sources."""
    label: str | None = None
    """Which of a classifier's outputs is the reward: its name or number. Put `yes` or `true` in quotes."""
    probability: bool = False
    """Take the label's probability instead of its logit."""
    normalize: bool = False
    """Shift and scale it to mean 0 and standard deviation 1 on 256 answers of the starting policy."""
    name: str | None = None
    """What the metrics call it; by default, the function's or the model's name."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to a model's chat template. A run's reward model has those of its training by default."""

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | Reward) else {"source": value}

    @field_validator("source")
    @classmethod
    def _text_or_callable(cls, source: Any) -> Any:
        if source == IN_MEMORY:
            raise ValueError("this function was passed in Python, and a recipe file cannot hold it. Name its file.")
        if not (callable(source) or (isinstance(source, str | os.PathLike) and source)):
            raise ValueError(f"should be a model or file.py:function, not {source!r:.80}.")
        return source if callable(source) else str(source)

    @field_serializer("source")
    def _source_as_text(self, source: Any) -> str:
        return source if isinstance(source, str) else IN_MEMORY


Rewards = Annotated[list[Reward], OneOrMore, Field(min_length=1)]


class UnnamedConfig(ComponentConfig):
    """A decoder whose name is only the default."""


def decoder_named(default: str) -> BeforeValidator:
    """Lets a recipe set a decoder's options without naming it."""

    def named(value: Any) -> Any:
        unnamed = isinstance(value, Mapping) and "name" not in value
        return UnnamedConfig.model_validate({"name": default, **value}) if unnamed else value

    return BeforeValidator(named)


class MethodDecoder(ComponentConfig):
    """Without a name, it is the method's own decoder."""

    name: str = ""


class Eval(Options):
    metrics: Annotated[list[str], OneOrMore] | None = None
    """See `alignkit list metrics`. In a run, they stand beside the method's loss, and default to the method's own."""
    decoder: Annotated[ComponentConfig, decoder_named("greedy")] = UnnamedConfig(name="greedy")
    """Writes the answers that the metrics read; by default `greedy`, or `diffusion` for such a model."""
    prefix_tokens: NonNegativeInt = 50
    """Tokens of a `text` row that are the prompt; of a shorter row, half. What follows is the reference."""
    reward: Rewards | None = None
    """For the metric `reward`: a reward, as in a recipe."""
    judge: Rewards | None = None
    """For `win_rate`: a reward, or a language model that is asked which answer is better."""
    coherence_model: Location = "sentence-transformers/all-MiniLM-L6-v2"
    """The encoder whose mean state is a text's embedding, for `coherence`."""
    fluency_model: Location = "openai-community/gpt2"
    """The language model that reads the answers, for `sample_perplexity`."""
    mauve_model: Location = "openai-community/gpt2-large"
    """The language model whose last state is a text's features, for `mauve`."""


class Label(Options):
    models: dict[str, Location] = Field(min_length=1)
    """The models that answer: a list, or a mapping from the names under which they are rated."""
    prompts: Source
    """A source of prompts."""
    judge: Rewards | None = None
    """A reward, as in a recipe. Without one, a person votes at the terminal."""
    annotator: str | None = None
    """The person's name in the votes; by default, the login name."""
    tie_margin: NonNegativeFloat = 0.0
    """Scores at most this far apart are a tie."""
    pairs_per_prompt: PositiveInt = 1
    """Comparisons for each prompt. With several models, the pairs of models take turns."""
    decoder: Annotated[ComponentConfig, decoder_named("sample")] = UnnamedConfig(name="sample")
    reward: Rewards | None = None
    """What guides the decoder, as in a recipe."""
    seed: int = 0
    """Decides the samples, and which answer is shown first."""
    model: dict[str, Any] = Field(default_factory=dict)
    """A recipe's `model` keys, such as `quantization`, for all models."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat templates."""
    micro_batch_tokens: TokenBudget = "auto"
    """Tokens a forward pass. It changes speed and memory only."""

    @field_validator("models", mode="before")
    @classmethod
    def _named_by_themselves(cls, models: Any) -> Any:
        return models if isinstance(models, Mapping) else {os.path.normpath(str(m)): m for m in as_list(models)}


class Recipe(Options):
    method: ComponentConfig
    model: Model
    data: Data
    decoder: MethodDecoder | None = None
    reward: Rewards | None = None
    train: Train = Train()
    eval: Eval = Eval()
    output_dir: Location
    hub: Hub = Hub()
