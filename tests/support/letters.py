"""A language of eight tokens, in which every short answer can be listed and scored by transformers alone."""

from itertools import product

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from alignkit.models.tokenizer import mark_scorer
from tests.support import tiny

END = 7
PROMPT = (0,)


def answers(length):
    """All that end within `length` tokens, or are cut there."""
    ended = [(*start, END) for size in range(length) for start in product(range(END), repeat=size)]
    return ended + list(product(range(END), repeat=length))


def text(tokens):
    return "".join(f" {tiny.LETTERS[token]}" for token in tokens if token != END)


def closed(tokens):
    return tokens if tokens[-1] == END else (*tokens, END)


def generator(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def logp(model, listed, temperature=1.0, prompt=PROMPT):
    """[answers]"""
    width = max(map(len, listed))
    ids = torch.tensor([prompt + answer + (0,) * (width - len(answer)) for answer in listed])
    every = (model(ids).logits[:, len(prompt) - 1 : -1] / temperature).log_softmax(-1)
    real = torch.arange(width) < torch.tensor([len(answer) for answer in listed])[:, None]
    return (every.gather(2, ids[:, len(prompt) :, None])[..., 0] * real).sum(1)


def save_discriminator(folder, base, prefixes=True, seed=1):
    """Its verdicts are random, and far from equal."""
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    torch.nn.init.normal_(model.score.weight, std=0.3)
    model.save_pretrained(folder)
    mark_scorer(tokenizer := AutoTokenizer.from_pretrained(base), prefixes)
    tokenizer.save_pretrained(folder)
    return str(folder)


def discriminator(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)


def features(model, listed):
    """[answers, hidden]"""
    return torch.stack([model.model(torch.tensor([PROMPT + answer])).last_hidden_state[0, -1] for answer in listed])


def logits(model, listed):
    """[answers]"""
    return model.score(features(model, listed))[:, 0]
