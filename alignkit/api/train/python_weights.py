"""Read a model that was passed in Python without changing it, and refuse what its saved files could not hold."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import xxhash
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from alignkit.api.train.python_quantization import dequantized, quantization_of, quantizes_to
from alignkit.core.errors import UserError, first_line
from alignkit.core.hashing import fingerprint
from alignkit.models.locate import ADAPTER_WEIGHTS
from alignkit.models.network import is_quantized_layer

#: Hooks and patched `forward` functions from these packages change no output, and may be left behind.
_HARMLESS_PACKAGES = ("torch", "transformers", "accelerate", "peft", "trl", "bitsandbytes", "liger_kernel")
#: Config keys that say how a model was loaded or is run, and not what it computes.
_INCIDENTAL_KEYS = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "pad_token_id")
#: The prefix under which PEFT saves the names of a model's modules.
_PEFT_PREFIX = "base_model.model."


class PassedModel:
    """The base model within an object that was passed as a model: its config and weights, without any adapter."""

    def __init__(self, passed: Any) -> None:
        passed = getattr(passed, "_orig_mod", passed)  # `torch.compile` wraps it
        model = passed.get_base_model() if isinstance(passed, PeftModel) else passed
        _require_supported_class(model)
        _require_whole_weights(model)
        self._model = model
        #: The Hub id or folder that it says it came from. Its weights may have changed since.
        self.name: str = model.name_or_path
        self.is_remote_code = type(model).__module__.startswith("transformers_modules.")
        self.is_on_cpu = all(parameter.device.type == "cpu" for parameter in model.parameters())
        #: The recipe's `model.quantization` that corresponds to it.
        self.quantization = quantization_of(model)
        self.adapter = PassedAdapter(passed) if getattr(passed, "peft_config", None) else None
        self.has_frozen_weights = not self.adapter and not all(weight.requires_grad for weight in model.parameters())

        self.config = deepcopy(model.config)
        vars(self.config).pop("quantization_config", None)
        self._meta_model = self._build_meta_model()
        #: The modules, by their names in a model without an adapter.
        self._modules = _base_modules(model)
        self._require_same_structure()

    def fingerprint(self) -> str:
        """A hash of the config, the stop tokens and every weight."""
        weights = {name: _tensor_fingerprint(self._weight(name)) for name in self._meta_model.state_dict()}
        return fingerprint(type(self._model).__name__, _settings(self._model), weights)

    def equals(self, folder: Path, rounds_to_bfloat16: bool) -> bool:
        """Whether the model in `folder` has the same config and weights.

        With `rounds_to_bfloat16` the run rounds the saved weights, so it makes no difference that these are rounded.
        """
        try:
            saved_config = type(self.config).from_pretrained(folder)
            if _config_values(saved_config) != _config_values(self.config) or hasattr(
                saved_config, "quantization_config"
            ):
                return False
            saved, loading_info = type(self._model).from_pretrained(folder, output_loading_info=True, use_kernels=False)
        except (OSError, ValueError, RuntimeError):  # its weights are missing, or have other shapes
            return False
        if loading_info["missing_keys"] or _settings(saved) != _settings(self._model):
            return False
        return all(self._has_weight(name, value, rounds_to_bfloat16) for name, value in saved.state_dict().items())

    def save(self, folder: Path) -> None:
        """Save it as a plain transformers model. Quantised layers are saved with their dequantised values."""
        model = self._build_meta_model()
        state = {name: self._weight(name) for name in model.state_dict()}
        model.load_state_dict(state, assign=True)
        if model.can_generate():
            # `save_pretrained` refuses some published generation configs, so this one is written by itself.
            model.generation_config = type(model.generation_config)()
        model.save_pretrained(folder, state_dict=state)
        if model.can_generate():
            self._model.generation_config.to_json_file(folder / "generation_config.json")

    def _weight(self, name: str) -> Tensor:
        module_name, _, attribute = name.rpartition(".")
        module = self._modules[module_name]
        if attribute == "weight" and is_quantized_layer(module):
            weight = dequantized(module).cpu()
            return weight.T.contiguous() if self._is_transposed(module_name) else weight
        value: Tensor = getattr(module, attribute)
        return value.detach()

    def _has_weight(self, name: str, saved: Tensor, rounds_to_bfloat16: bool) -> bool:
        module_name, _, attribute = name.rpartition(".")
        module = self._modules[module_name]
        if attribute == "weight" and is_quantized_layer(module):
            return quantizes_to(saved.T if self._is_transposed(module_name) else saved, module)
        weight = self._weight(name).cpu()
        if rounds_to_bfloat16 and weight.dtype == torch.bfloat16:
            saved = saved.bfloat16()
        common_dtype = torch.promote_types(weight.dtype, saved.dtype)
        return torch.equal(weight.to(common_dtype), saved.to(common_dtype))

    def _is_transposed(self, module_name: str) -> bool:
        """GPT-2 stores its weights as [inputs, outputs], and bitsandbytes turns them round."""
        return isinstance(self._meta_model.get_submodule(module_name), Conv1D)

    def _build_meta_model(self) -> Any:
        try:
            with torch.device("meta"):
                return type(self._model)(deepcopy(self.config))
        except Exception as error:  # layers raise unrelated types for sizes that do not fit
            raise UserError(f"model: its config makes no model ({first_line(error)}). Fix `model.config`.") from None

    def _require_same_structure(self) -> None:
        """Refuse a model that transformers would not build again from its config."""
        expected_modules = dict(self._meta_model.named_modules(remove_duplicate=False))
        advice = "A run loads the model from its config and its weights, so"
        for name in sorted(expected_modules.keys() ^ self._modules.keys()):
            raise UserError(
                f"model: it differs from its config in the module `{name}`. {advice} make `model.config` match."
            )
        for name, expected in expected_modules.items():
            module = self._modules[name]
            if type(module) is not type(expected) and not is_quantized_layer(module):
                raise UserError(
                    f"model: `{name}` is a {type(module).__name__}, and its config makes a {type(expected).__name__}. "
                    f"{advice} it cannot train replaced modules. Put the original back."
                )
            if _has_own_code(module):
                raise UserError(
                    f"model: `{name or type(module).__name__}` has a hook or a patched `forward`. {advice} that code "
                    "would not run. Remove it."
                )
            if not is_quantized_layer(module) and _shapes(module) != _shapes(expected):
                raise UserError(
                    f"model: `{name}` has the weights {_shapes(module)}, and its config makes {_shapes(expected)}. "
                    f"{advice} make `model.config` match."
                )


class PassedAdapter:
    """The active LoRA adapter of a `PeftModel`, or of a transformers model that has loaded one."""

    def __init__(self, model: Any) -> None:
        names = model.active_adapters if isinstance(model, PeftModel) else model.active_adapters()
        configs = [model.peft_config[name] for name in names]
        if len(configs) != 1 or type(configs[0]) is not LoraConfig:
            raise UserError(
                "model: only a single active LoRA adapter can be trained further. Choose one with `set_adapter`, or "
                "pass the result of `merge_and_unload()`."
            )
        layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
        if any(layer.merged or layer.disable_adapters for layer in layers):
            raise UserError(
                "model: its adapter is merged or switched off. Undo that with `unmerge_adapter()` or "
                "`enable_adapter_layers()`, or pass the result of `merge_and_unload()` or `unload()`."
            )

        self._config = deepcopy(configs[0])
        # PiSSA and its like changed the base weights when they ran, and must not do so again at each load.
        self._config.init_lora_weights = True
        self._config.inference_mode = True
        self._config.base_model_name_or_path = None
        self._config.revision = None
        for key, value in vars(self._config).items():
            if isinstance(value, set):  # its order differs between processes
                setattr(self._config, key, sorted(value))
        base_model = model.get_base_model() if isinstance(model, PeftModel) else model
        if self._config.task_type is None and base_model.can_generate():
            self._config.task_type = "CAUSAL_LM"

        prefix = "" if isinstance(model, PeftModel) else _PEFT_PREFIX
        # The model's own `state_dict` would make bitsandbytes repack its weights.
        parameters = dict(model.named_parameters(remove_duplicate=False))
        state = get_peft_model_state_dict(model, parameters, names[0], save_embedding_layers=False)
        self._weights = {prefix + name: value.detach().cpu().clone() for name, value in state.items()}

    def fingerprint(self) -> str:
        """A hash of the adapter's settings and weights."""
        settings = self._config.to_dict()
        settings.pop("peft_version", None)
        return fingerprint(settings, {name: _tensor_fingerprint(value) for name, value in self._weights.items()})

    def save(self, folder: Path, base: str, revision: str | None) -> None:
        """Save it as PEFT does, as an adapter for the model `base`."""
        config = deepcopy(self._config)
        config.base_model_name_or_path = base
        config.revision = revision
        config.save_pretrained(folder)
        weights = {name: value.contiguous() for name, value in self._weights.items()}
        save_file(weights, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def _require_supported_class(model: Any) -> None:
    class_name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise UserError(
            f"model: should be a name, a transformers model or a PeftModel, not a {class_name}. If that wraps a model, "
            "pass the model itself; a tokenizer goes in `tokenizer`."
        )
    if type(model).__module__.partition(".")[0] not in ("transformers", "transformers_modules"):
        raise UserError(
            f"model: {class_name} is a class of your own, and a run loads models through transformers. Save it with "
            "`register_for_auto_class`, name that folder, and set model.trust_remote_code=true."
        )
    if not model.can_generate() and not class_name.endswith(("ForSequenceClassification", "ForMaskedLM")):
        raise UserError(
            f"model: a {class_name} has no head that can be trained. Load it with AutoModelForCausalLM, or for a reward "
            "model with AutoModelForSequenceClassification."
        )


def _require_whole_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "ds_id"):
            raise UserError(
                "model: DeepSpeed has sharded its weights already. Load it before any Accelerator or "
                "TrainingArguments exists, or pass its name. The run shards it by itself."
            )
        if parameter.is_meta:
            raise UserError(
                f"model: `{name}` has no values in memory: it is offloaded or on the meta device. Load the model "
                "without `device_map`, or pass its name."
            )


def _base_modules(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """Map each name in the base model to its module, looking through the layers in which PEFT wraps them."""
    if isinstance(module, AuxiliaryTrainingWrapper):
        return _base_modules(module.original_module, name)
    if isinstance(module, BaseTunerLayer):
        return _base_modules(module.get_base_layer(), name)
    modules = {name: module}
    for child_name, child in module._modules.items():  # `named_children` skips a module that is shared
        if child is not None:
            modules |= _base_modules(child, f"{name}.{child_name}".lstrip("."))
    return modules


def _shapes(module: nn.Module) -> dict[str, list[int]]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return {name: list(parameter.shape) for name, parameter in parameters}


def _has_own_code(module: nn.Module) -> bool:
    """Whether the user has given the module a hook or another `forward`."""
    functions = [*module._forward_hooks.values(), *module._forward_pre_hooks.values(), vars(module).get("forward")]
    for function in filter(None, functions):
        function = getattr(function, "__wrapped__", None) or getattr(function, "func", function)  # as of a `partial`
        if str(getattr(function, "__module__", "")).partition(".")[0] not in _HARMLESS_PACKAGES:
            return True
    return False


def _config_values(config: Any) -> dict[str, Any]:
    values = config.to_dict()
    return {key: value for key, value in values.items() if key not in (*_INCIDENTAL_KEYS, "quantization_config")}


def _settings(model: Any) -> tuple[dict[str, Any], Any]:
    """What decides a run beside the weights: the config, and the tokens at which generation stops."""
    stop_tokens = model.generation_config.eos_token_id if model.can_generate() else None
    return _config_values(model.config), stop_tokens


def _tensor_fingerprint(tensor: Tensor) -> str:
    raw_bytes = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return fingerprint(tensor.dtype, list(tensor.shape), xxhash.xxh3_128_hexdigest(raw_bytes.data))
