"""Tiny random models, a tiny tokenizer, and made-up rows."""

import json
import random
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "fast", "slow", "the", "a", "good"]
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
LETTERS = [*"abcdefg", "</s>"]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2}
WIDE = {"hidden_size": 256, "intermediate_size": 320, "num_hidden_layers": 1}
ARCHITECTURES = {
    "llama": GROUPED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "qwen3": GROUPED | {"head_dim": 16},
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma2": GROUPED
    | {"head_dim": 16, "sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
    | {"query_pre_attn_scalar": 4},
    "granite": GROUPED | {"logits_scaling": 4.0, "attention_multiplier": 0.3, "embedding_multiplier": 3.0},
    "cohere": GROUPED | {"logit_scale": 0.25},
    "mixtral": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": GROUPED
    | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "gpt_oss": GROUPED | {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 4},
    "opt": SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}


@cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>", "<|turn|>", "<|end|>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([*WORDS, *(f" {word}" for word in WORDS), "user", "assistant"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def tokenizer(template=TEMPLATE):
    """It adds BOS to plain text, its template writes BOS too, and its pad token is its EOS."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def save_model(folder, architecture="llama", template=TEMPLATE, seed=0, **settings):
    words = tokenizer(template)
    defaults = {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": [2, 4] if template else 2}
    defaults |= {"pad_token_id": None, "initializer_range": 0.2, "max_position_embeddings": 512}
    config = transformers.AutoConfig.for_model(architecture, **defaults | ARCHITECTURES[architecture] | settings)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def sentence(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def pairs(count, seed=0, chat=True):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        prompt, chosen, rejected = sentence(rng, 4, 9), f"good {sentence(rng, 1, 12)}", f"slow {sentence(rng, 1, 30)}"
        if chat:
            rows.append({"prompt": [user(prompt)], "chosen": [assistant(chosen)], "rejected": [assistant(rejected)]})
        else:
            rows.append({"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"})
    return rows


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def save_encoder(folder, labels=None):
    """A tiny BERT: a classifier with `labels`, or else a masked language model. Its words are whole tokens."""
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=48).save_pretrained(folder)
    settings = {"id2label": dict(enumerate(labels))} if labels else {}
    config = transformers.BertConfig(vocab_size=len(vocabulary), initializer_range=0.2, **SIZES, **settings)
    torch.manual_seed(0)
    kind = transformers.BertForSequenceClassification if labels else transformers.BertForMaskedLM
    kind(config).save_pretrained(folder)
    return str(folder)


def save_letter_model(folder):
    """Eight tokens, `a` to `g` and the end token: few enough to enumerate every short answer."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(LETTERS)}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    save_model(folder, template=None, vocab_size=8, bos_token_id=None, eos_token_id=7, initializer_range=0.12)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    return str(folder)


def save_wide_model(folder, architecture="llama"):
    """One layer, just wide enough for the CPU's tuned matrix products, which smaller weights never take."""
    sizes = {"n_embd": 256, "n_layer": 1} if architecture == "gpt2" else WIDE
    return save_model(folder, architecture, initializer_range=0.05, **sizes)


def save_wide_encoder(folder, labels=None):
    """Like `save_encoder`, but wide enough for the tuned matrix products, in its vocabulary projection too."""
    save_encoder(folder, labels)
    config = transformers.BertConfig.from_pretrained(folder)
    config.update(WIDE | {"vocab_size": 256, "initializer_range": 0.05})
    torch.manual_seed(0)
    kind = transformers.BertForSequenceClassification if labels else transformers.BertForMaskedLM
    kind(config).save_pretrained(folder)
    return str(folder)
