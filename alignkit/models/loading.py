"""Load networks as a recipe's `model` section asks. Those on one base model share one copy of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging

from alignkit.config.schema import Model
from alignkit.core.errors import UserError, first_line, require
from alignkit.models import adapters
from alignkit.models.classifier import Classifier
from alignkit.models.kernels.cpu.allocator import keep_freed_memory
from alignkit.models.kernels.fused import with_fast_kernels
from alignkit.models.locate import ModelSource
from alignkit.models.network import Bidirectional, Network
from alignkit.models.policy import Policy
from alignkit.models.runner import ModelRunner

M = TypeVar("M", bound=nn.Module)


class Loader:
    """Each network gets modules of its own around the shared weights, so no adapter is ever switched for another."""

    def __init__(self, options: Model, device: torch.device, seed: int = 0) -> None:
        self._options, self.device, self._seed = options, device, seed
        self.dtype = compute_dtype(options, device)
        if device.type == "cpu":
            keep_freed_memory()
        self._bases: dict[tuple[str, str | None], PreTrainedModel] = {}

    @classmethod
    def beside(cls, network: Network) -> "Loader":
        """For a helper with unquantised weights of its own, on the network's device and in its precision."""
        return cls(Model.parse({"name": "-", "dtype": str(network.dtype).removeprefix("torch.")}), network.device)

    def policy(self, files: ModelSource) -> Policy:
        """Load a causal language model with frozen weights."""
        return Policy(self._frozen(self._language_model(files), files), self.dtype)

    def reference(self, policy: Network, files: ModelSource) -> Policy:
        """A frozen copy of a policy with all weights trained, which gives the very logits that it starts with.

        In bfloat16, the policy's weights are in float32. Autocast rounds those of its linear layers, so the copy
        keeps them in bfloat16. Its embeddings and norms stay in float32, or it would round where the policy does not.
        """
        if self.dtype == torch.float32:
            return self.policy(files)
        if any(hasattr(parameter, "ds_id") for parameter in policy.parameters()):  # ZeRO-3 has all in bfloat16
            return self.policy(files) if files.adapter is None else self.trained_policy(files, []).requires_grad_(False)
        # Without an adapter merged in, the base model's weights serve, and reward adapters share them.
        base = dict(self._language_model(files).named_parameters()) if files.adapter is None else {}
        rounded = {}
        for name, parameter in policy.model.named_parameters():  # a tied head is listed as the embedding
            layer = policy.model.get_submodule(name.rpartition(".")[0])
            if type(layer) in (nn.Linear, Conv1D):
                rounded[id(parameter)] = base[name] if base else nn.Parameter(parameter.detach().to(self.dtype))
        return Policy(deepcopy(policy.model, rounded).requires_grad_(False), self.dtype)

    def merged(self, files: ModelSource) -> Policy | Classifier:
        """Frozen, with the adapter added into weights that no other network shares."""
        if files.has_head:
            return Classifier(_merged(self._with_head(files, files.labels)[0], files).requires_grad_(False), self.dtype)
        model, _ = self._load(files, language_model_kind(files), self.dtype)
        return Policy(_merged(model, files).requires_grad_(False), self.dtype)

    def trained_encoder(self, files: ModelSource) -> Bidirectional:
        return Bidirectional(self.trained_policy(files, []).model, self.dtype).train()

    def backbone(self, files: ModelSource) -> Network:
        """Frozen, and for its hidden states alone."""
        kind = Bidirectional if files.is_encoder else Network
        model = self._language_model(files) if files.adapter else self._load(files, AutoModel, self.dtype)[0]
        return kind(self._frozen(model, files), self.dtype)

    def forget(self) -> None:
        """Let the base weights go with the networks that use them."""
        self._bases.clear()

    def alone(self, network: Network, budget: int | str = "auto") -> ModelRunner:
        """For inference on this process."""
        return ModelRunner.alone(network.to(self.device), budget)

    def classifier(self, files: ModelSource) -> Classifier:
        """Frozen."""
        model, missing = self._with_head(files, files.labels)
        if missing and files.adapter is None:
            raise UserError(f"{files.base} has no weights for its head ({missing[0]}). Name a trained reward model.")
        return Classifier(self._frozen(model, files), self.dtype)

    def trained_policy(self, files: ModelSource, new_tokens: list[int]) -> Policy:
        """The policy at its start. With LoRA, it also trains the embedding rows of `new_tokens`."""
        lora = self._options.lora
        if lora is None:
            model = _merged(self._load(files, language_model_kind(files), torch.float32)[0], files)
        elif files.adapter is not None:
            model = adapters.load_to_continue(self._language_model(files), files.adapter)
        else:
            model = adapters.create(self._language_model(files), lora, self._seed, files.commit, new_tokens)
        if lora is not None and self.dtype != torch.float32:
            adapters.round_saved_modules(model, self.dtype)
        return Policy(_trainable(model), self.dtype).train()

    def trained_classifier(self, files: ModelSource, head_std: float | None = None) -> Classifier:
        """A model with one output. A head that `files` lack is drawn, by default with std 1 / sqrt(hidden + 1)."""
        lora = self._options.lora
        model, missing = self._with_head(files, 1, trained_whole=lora is None)
        adapters.draw_head(model, missing, self._seed, head_std)
        heads = sorted({name.rpartition(".")[0] for name in missing})
        if files.adapter is not None:
            model = adapters.load_with_head(model, files.adapter, heads)
            model = adapters.merge(model).requires_grad_(True) if lora is None else model
        elif lora is not None:
            model = adapters.create(model, lora, self._seed, files.commit, heads=heads)
        return Classifier(_trainable(model), self.dtype).train()

    def _language_model(self, files: ModelSource) -> PreTrainedModel:
        key = (files.base, files.commit)
        if key not in self._bases:
            model, _ = self._load(files, language_model_kind(files), self.dtype)
            self._bases[key] = model.requires_grad_(False)
        return _weight_sharing_copy(self._bases[key])

    def _with_head(self, files: ModelSource, labels: int, trained_whole: bool = False) -> tuple[Any, list[str]]:
        """The base model with a classification head, and the names of the weights that it has no values for."""
        if trained_whole or (files.base, files.commit) not in self._bases:
            dtype = torch.float32 if trained_whole else self.dtype
            kind = AutoModelForSequenceClassification
            return self._load(files, kind, dtype, num_labels=labels, ignore_mismatched_sizes=True)
        model = self._language_model(files)
        width = model.config.get_text_config().hidden_size
        model.score = nn.Linear(width, labels, bias=False, dtype=self.dtype).requires_grad_(False)
        return model, ["score.weight"]

    def _frozen(self, model: PreTrainedModel, files: ModelSource) -> Any:
        adapted = model if files.adapter is None else adapters.load(model, files.adapter)
        return with_fast_kernels(disable_dropout(adapted).requires_grad_(False))

    def _load(self, files: ModelSource, kind: Any, dtype: torch.dtype, **settings: Any) -> tuple[Any, list[str]]:
        if quantization := self._options.quantization:
            require("bitsandbytes", "quantization", "model.quantization")
            settings |= {"quantization_config": _quantization(quantization, dtype), "device_map": {"": self.device}}
        try:
            with _quiet_about_new_weights():
                model, report = kind.from_pretrained(
                    files.base,
                    revision=files.revision,
                    trust_remote_code=files.trust_remote_code,
                    use_kernels=False,  # on a GPU, transformers would fetch code from the Hub and run it
                    dtype=dtype,
                    output_loading_info=True,
                    **settings,
                )
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{files.base}: the weights do not load ({first_line(error)}). Fetch them, as `alignkit prefetch` does."
            ) from None
        missing = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
        body = [name for name in missing if name.startswith(f"{model.base_model_prefix}.") and "pooler" not in name]
        if absent := missing if kind is language_model_kind(files) else body:
            raise UserError(f"{files.base} has no weights for {', '.join(absent[:3])}. Name a whole model.")
        return disable_dropout(model), missing


def language_model_kind(files: ModelSource) -> Any:
    return AutoModelForMaskedLM if files.is_encoder else AutoModelForCausalLM


def compute_dtype(options: Model, device: torch.device) -> torch.dtype:
    if options.dtype == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else torch.float32
    return torch.bfloat16 if options.dtype == "bfloat16" else torch.float32


def disable_dropout(model: M) -> M:
    """Architectures keep their rates in dropout modules or in plain attributes."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and name.endswith(("dropout", "layerdrop", "jitter_noise")):
                setattr(module, name, 0.0)
    return model


def _weight_sharing_copy(model: PreTrainedModel) -> PreTrainedModel:
    """New modules around the same weights. A quantised layer keeps state beside its weight, and is shared whole."""
    quantized = [module for module in model.modules() if type(module).__module__.startswith("bitsandbytes")]
    return deepcopy(model, {id(shared): shared for shared in [*model.parameters(), *quantized]})


def _merged(model: PreTrainedModel, files: ModelSource) -> PreTrainedModel:
    merged = model if files.adapter is None else adapters.merge(adapters.load(model, files.adapter))
    return merged.requires_grad_(True)


def _trainable(model: Any) -> Any:
    for parameter in model.parameters():
        if parameter.requires_grad and not hasattr(parameter, "ds_id"):  # ZeRO-3 keeps float32 copies itself
            parameter.data = parameter.data.float()
    return with_fast_kernels(model)


def _quantization(kind: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    heads = {"llm_int8_skip_modules": ["lm_head", "embed_out", "score", "classifier", "pre_classifier", "pooler"]}
    if kind == "int8":
        # With a threshold, outlier columns are chosen over the micro-batch, and a row's result depends on its peers.
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0, **heads)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_use_double_quant=True,
        **heads,
    )


@contextmanager
def _quiet_about_new_weights() -> Iterator[None]:
    """transformers warns of every head that it creates. Which weights may be missing is decided here."""
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)
