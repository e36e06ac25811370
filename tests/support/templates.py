"""The chat templates that TRL ships, each on a small tokenizer that has its control tokens."""

import re
from functools import cache
from itertools import groupby
from pathlib import Path

import transformers
import trl
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support import tiny

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

SPECIAL = re.compile(
    r"<\|[\w ]+\|>|<｜[^｜<>]+｜>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:assistant|user|system)>"  # noqa: RUF001
)
#: Phi's templates put these together from the role's name.
ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>"]
#: As in Qwen's tokenizers, these are tokens but not special ones.
ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response)>")


@cache
def _vocabulary():
    """As in real tokenizers, a word takes the space before it, and a blank line is one token."""
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?[A-Za-z]+|\d|\s*\n+|\s|[^\sA-Za-z\d]+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>", "</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    texts = [*tiny.WORDS, *(f" {word}" for word in tiny.WORDS), "user", "assistant", "system", "\n\n"]
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name=None, template=None, added=()):
    """For the template that TRL calls `name`, or for the text `template`. `added` are further special tokens."""
    template = template or source(name)
    words = Tokenizer.from_str(_vocabulary())
    words.add_special_tokens(sorted({*SPECIAL.findall(template), *ROLE_TOKENS, *added}))
    words.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(set(ORDINARY.findall(template)))])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def save_model(folder, words):
    """A tiny random Llama for the tokenizer `words`."""
    tiny.save_model(folder, vocab_size=len(words), eos_token_id=words.eos_token_id, max_position_embeddings=2048)
    words.save_pretrained(folder)
    return str(folder)


def trained_turns(group):
    """For each run of trained tokens in the group: the tokens before it, and its own."""
    turns = []
    for answer, sequence in zip(group.answers, group.sequences, strict=True):
        scored = {len(group.prompt) + index for index in answer.scored}
        for is_trained, run in groupby(range(len(sequence)), scored.__contains__):
            indices = list(run)
            if is_trained:
                turns.append((list(sequence[: indices[0]]), list(sequence[indices[0] : indices[-1] + 1])))
    return turns
