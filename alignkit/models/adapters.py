"""LoRA adapters, through PEFT: create one, load one, and run a policy as its own reference."""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.integrations import gather_params_ctx
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from alignkit.config.schema import Lora
from alignkit.core.errors import UserError, first_line
from alignkit.core.hashing import derive_seed
from alignkit.models.locate import ADAPTER_CONFIG, ADAPTER_WEIGHTS

#: The adapter that is trained, and the frozen copy of its start when training continues an earlier one.
TRAINED, REFERENCE = "default", "reference"


def create(
    model: PreTrainedModel,
    options: Lora,
    seed: int,
    revision: str | None = None,
    new_tokens: Sequence[int] = (),
    heads: Sequence[str] | None = None,
) -> PeftModel:
    """A new adapter that changes nothing yet. It also trains the rows of `new_tokens`, or a classifier's `heads`."""
    _require_modules(model, options)
    settings = options.model_dump()
    if heads is None:
        settings |= {
            "task_type": "CAUSAL_LM" if model.can_generate() else None,
            "trainable_token_indices": _token_rows(model, options, new_tokens),
        }
    else:
        settings |= {"task_type": "SEQ_CLS", "modules_to_save": [*(options.modules_to_save or ()), *heads]}
    head = model.get_output_embeddings()
    try:
        adapted = _adapt(model, LoraConfig(**settings), revision)
    except (ValueError, re.error) as error:
        raise UserError(f"model.lora: {first_line(error)} {_module_names(model)}") from None
    if options.use_dora and head is not None and hasattr(model.get_output_embeddings(), "lora_A"):
        raise UserError("model.lora: use_dora does not work on the vocabulary head. Take it out of target_modules.")
    seed_adapter(adapted, seed)
    if options.use_dora:
        _measure_magnitudes(adapted)
    return adapted


def _measure_magnitudes(model: PeftModel) -> None:
    """Start DoRA's magnitudes at the norms that its forward pass divides by, which are in float32.

    PEFT measures them in the base weights' precision, so in bfloat16 a new adapter would rescale every row.
    """
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and TRAINED in layer.lora_A and TRAINED in layer.lora_magnitude_vector:
            layer.lora_magnitude_vector[TRAINED].update_layer(
                base_layer=layer.get_base_layer(),
                lora_A=layer.lora_A[TRAINED].weight.detach().float(),
                lora_B=layer.lora_B[TRAINED].weight.detach().float(),
                scaling=layer.scaling[TRAINED],
            )


def round_saved_modules(model: nn.Module, dtype: torch.dtype) -> None:
    """Round the outputs of `modules_to_save` to `dtype`, as those of the reference model's are.

    Their weights are trained in float32, and an embedding or a norm would pass that precision on to later layers.
    """

    def rounded(module: nn.Module, inputs: object, output: object) -> object:
        return output.to(dtype) if isinstance(output, Tensor) and output.is_floating_point() else output

    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            module.register_forward_hook(rounded)


def load(model: PreTrainedModel, folder: Path, trainable: bool = False) -> PeftModel:
    return PeftModel.from_pretrained(model, str(folder), is_trainable=trainable, torch_device="cpu")


def load_to_continue(model: PreTrainedModel, folder: Path) -> PeftModel:
    """The adapter, trainable, and a frozen copy of it as the reference."""
    adapted = load(model, folder, trainable=True)
    with using(adapted, TRAINED):
        adapted.load_adapter(str(folder), REFERENCE, torch_device="cpu")
    return adapted


def load_with_head(model: PreTrainedModel, folder: Path, heads: Sequence[str]) -> PeftModel:
    """Continue an adapter on a classifier. A language model's adapter gains `heads`, and loses its vocabulary head."""
    config = LoraConfig.from_pretrained(str(folder))
    if config.task_type == "SEQ_CLS":
        return load(model, folder, trainable=True)
    rows = config.trainable_token_indices
    if isinstance(rows, dict):
        embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
        rows = {name: tokens for name, tokens in rows.items() if embedding.endswith(name)}
    saved = [*(config.modules_to_save or ()), *heads]
    config = replace(
        config, task_type="SEQ_CLS", inference_mode=False, modules_to_save=saved, trainable_token_indices=rows
    )
    adapted = _adapt(model, config, config.revision)
    own_heads = {name: value for name, value in _whole_state(adapted).items() if ".modules_to_save." in name}
    start = {name.replace(f".modules_to_save.{TRAINED}", ""): value for name, value in own_heads.items()}
    set_peft_model_state_dict(adapted, start | load_file(folder / ADAPTER_WEIGHTS))
    return adapted


def merge(model: PeftModel) -> PreTrainedModel:
    """Add the adapter into the base weights. If ZeRO-3 has sharded them, one layer is whole at a time."""
    base = model.get_base_model()
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    tied = getattr(base.config, "tie_word_embeddings", False) and head is not None
    if tied and any(isinstance(layer, LoraLayer | ModulesToSaveWrapper) for layer in (embedding, head)):
        base.config.tie_word_embeddings = False  # the adapter changes one without the other
        own = head.get_base_layer() if isinstance(head, LoraLayer) else head
        if not isinstance(own, ModulesToSaveWrapper):
            with gather_params_ctx(own.weight, modifier_rank=None):
                own.weight = nn.Parameter(own.weight.detach().clone())
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            with gather_params_ctx(list(layer.parameters())):
                layer.merge()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="All adapters are already merged|Model with `tie_word_embeddings")
        merged: PreTrainedModel = model.merge_and_unload()
    return merged


def settings_of(folder: Path) -> Lora:
    """The options with which an adapter was made."""
    settings = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
    if settings.get("peft_type") != "LORA":
        raise UserError(f"{folder} is no LoRA adapter. Set model.lora=null to merge it and train all weights.")
    if isinstance(settings.get("target_modules"), list):
        settings["target_modules"].sort()
    return Lora.parse({key: value for key, value in settings.items() if key in Lora.model_fields})


@contextmanager
def using(model: PeftModel, adapter: str | None) -> Iterator[None]:
    """Run `model` with another adapter, or with none. What is trainable stays so, which PEFT would change."""
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    previous = model.active_adapter

    def keep_trainable() -> None:
        for parameter in model.parameters():
            parameter.requires_grad_(parameter in trainable)

    try:
        with model.disable_adapter() if adapter is None else nullcontext():
            if adapter is not None:
                model.set_adapter(adapter)
            keep_trainable()
            yield
    finally:
        model.set_adapter(previous)
        keep_trainable()


def seed_adapter(model: nn.Module, seed: int) -> None:
    """PEFT's start for the random matrices, drawn by name: no rank, and no other adapter, changes it."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".lora_A." in name:
            values = nn.init.kaiming_uniform_(torch.empty(parameter.shape), a=5**0.5, generator=_generator(seed, name))
            parameter.data.copy_(values)
        elif parameter.requires_grad and ".lora_embedding_B." in name:
            parameter.data.copy_(torch.randn(parameter.shape, generator=_generator(seed, name)))


def draw_head(model: nn.Module, names: Sequence[str], seed: int, std: float | None = None) -> None:
    """Values for new weights, by name likewise: with std 1 / sqrt(inputs + 1), and biases of zero.

    `std` is for the layer with the one output. Zeros in an encoder's pooler too would stop all gradients.
    """
    for name in names:
        parameter = model.get_parameter(name)
        with gather_params_ctx(parameter):
            spread = (parameter.shape[-1] + 1) ** -0.5 if std is None or len(parameter) > 1 else std
            values = torch.randn(parameter.shape, generator=_generator(seed, name)) * spread
            parameter.data.copy_(values * (parameter.dim() > 1))


def _generator(seed: int, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, name))


def _adapt(model: PreTrainedModel, config: LoraConfig, revision: str | None) -> PeftModel:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # PEFT sets it by itself for GPT-2
        return get_peft_model(model, config, revision=revision)


def _whole_state(model: nn.Module) -> dict[str, Tensor]:
    """The trainable weights, gathered if ZeRO-3 has sharded them."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    with gather_params_ctx(list(trainable.values()), modifier_rank=None):
        return {name: parameter.detach().clone() for name, parameter in trainable.items()}


def _require_modules(model: nn.Module, options: Lora) -> None:
    """PEFT is content if any one name matches."""
    names = [f".{name}" for name, _ in model.named_modules()]
    for key in ("target_modules", "modules_to_save"):
        listed = getattr(options, key)
        for wanted in listed if isinstance(listed, list) else ():
            if not any(name.endswith(f".{wanted}") for name in names):
                raise UserError(f"model.lora: {key} names `{wanted}`, which is missing. {_module_names(model)}")


def _module_names(model: nn.Module) -> str:
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")}
    return f"This model has: {', '.join(sorted(names))}."


def _token_rows(model: PreTrainedModel, options: Lora, tokens: Sequence[int]) -> dict[str, list[int]] | None:
    """PEFT ties the head's rows to the embedding's by itself; an untied head is named apart."""
    if not tokens:
        return None
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    saved_whole = {layer for layer in (embedding, head) if names[layer].endswith(tuple(options.modules_to_save or ()))}
    tied = head.weight is embedding.weight
    if tied and len(saved_whole) == 1:
        raise UserError(
            f"model.lora.modules_to_save: {names[embedding]} and {names[head]} are tied, and the chat template's "
            "tokens must be trained in both. Name both, or neither."
        )
    layers = [embedding] if tied else [embedding, head]
    return {names[layer]: list(tokens) for layer in layers if layer not in saved_whole} or None
