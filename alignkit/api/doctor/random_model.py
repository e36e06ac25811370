"""A Llama with random weights, in a size that suits the device, and random rows for it."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from alignkit.api.doctor.workspace import Workspace
from alignkit.core.files import staged
from alignkit.distributed.context import default_device

SPECIAL_TOKENS = ("<pad>", "</s>", "<unk>")
PAD_TOKEN = 0
END_TOKEN = 1


@dataclass(frozen=True)
class Sizes:
    """The sizes of a Llama and of its rows."""

    hidden: int
    intermediate: int
    layers: int
    heads: int
    key_value_heads: int
    vocabulary: int
    #: The tokens of a prompt with its longer completion.
    length: int
    tied_head: bool = True

    @property
    def matrix_weights(self) -> int:
        """The weights of the layers' matrices and of the head. Each costs a token 2 FLOP in a forward pass."""
        key_width = self.hidden // self.heads * self.key_value_heads
        layer = self.hidden * (2 * self.hidden + 2 * key_width + 3 * self.intermediate)
        return self.layers * layer + self.hidden * self.vocabulary


#: On a CPU, wide enough for the tuned matrix products. On a GPU, as wide as a 1B model, with an 8B model's head size.
SIZES = {
    "cpu": Sizes(hidden=256, intermediate=1024, layers=2, heads=4, key_value_heads=2, vocabulary=2048, length=64),
    "cuda": Sizes(hidden=2048, intermediate=5632, layers=4, heads=16, key_value_heads=4, vocabulary=32000, length=1000),
}


def device_sizes() -> Sizes:
    """The sizes for this process's device."""
    return SIZES[default_device().type]


def model_folder(workspace: Workspace) -> Path:
    """The folder of the checks' model, which is written on first use."""
    folder = workspace.scratch / "model"
    if not folder.exists():
        with staged(folder) as partial:
            save_random_model(partial, device_sizes(), torch.device("cpu"))  # so it is the same on every rank
    return folder


def save_random_model(folder: Path, sizes: Sizes, device: torch.device) -> None:
    """Build the model on `device`, and save it in bfloat16. Its tokenizer has one word for each token."""
    config = LlamaConfig(
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_value_heads,
        vocab_size=sizes.vocabulary,
        tie_word_embeddings=sizes.tied_head,
        max_position_embeddings=4096,
        initializer_range=sizes.hidden**-0.5,  # attention scores and logits get a standard deviation of 1
        pad_token_id=PAD_TOKEN,
        bos_token_id=None,
        eos_token_id=END_TOKEN,
    )
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")

    words = [*SPECIAL_TOKENS, *map(_word, range(len(SPECIAL_TOKENS), sizes.vocabulary))]
    backend = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.save_pretrained(folder)


def random_tokens(rng: random.Random, sizes: Sizes, count: int) -> tuple[int, ...]:
    """`count` tokens, none of which is a special one."""
    return tuple(rng.choices(range(len(SPECIAL_TOKENS), sizes.vocabulary), k=count))


def random_text(rng: random.Random, sizes: Sizes, count: int) -> str:
    """A text of `count` tokens."""
    return " ".join(map(_word, random_tokens(rng, sizes, count)))


def random_pairs(sizes: Sizes, count: int, length: int) -> list[dict[str, str]]:
    """Preference pairs of uneven lengths. With its end token, no sequence has more than `length` tokens."""
    rng = random.Random(0)

    def text() -> str:
        return random_text(rng, sizes, rng.randrange(length // 4, length // 2))

    return [{"prompt": text(), "chosen": f" {text()}", "rejected": f" {text()}"} for _ in range(count)]


def _word(token: int) -> str:
    return f"w{token}"
