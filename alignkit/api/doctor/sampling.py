"""Compare alignkit's sampler with transformers' `generate`, and its samples with the model's distribution."""

import random
import time
from typing import Any

import torch
from torch import Tensor

from alignkit.api.doctor.arithmetic import load_plain_model
from alignkit.api.doctor.device import default_dtype, matrix_rate
from alignkit.api.doctor.random_model import PAD_TOKEN, device_sizes, model_folder, random_tokens
from alignkit.api.doctor.results import CheckResult
from alignkit.api.doctor.workspace import Workspace
from alignkit.api.infer.model import InferenceModel
from alignkit.config.model import Model
from alignkit.core.groups import Tokens
from alignkit.core.hashing import derive_seed
from alignkit.decoding.completions import Request
from alignkit.decoding.greedy import Greedy
from alignkit.decoding.sample import Sample
from alignkit.distributed.context import default_device

PROMPTS = 4
SAMPLES_PER_PROMPT = 8
NEW_TOKENS = 24
TEMPERATURE = 0.5
#: Two logits that are this close can swap places by rounding. All logits have a standard deviation of 1.
TIES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.25}
#: The standard errors by which the samples' log-probability may differ from its expectation.
MAX_DEVIATION = 5


def check_sampling(workspace: Workspace) -> CheckResult:
    """Greedy completions must be those of `generate`, but for ties. Samples must be as likely as the model expects."""
    sizes = device_sizes()
    dtype = default_dtype()
    rng = random.Random(0)
    prompts = [random_tokens(rng, sizes, sizes.length // (2 + index)) for index in range(PROMPTS)]
    model = InferenceModel(Model(name=str(model_folder(workspace))), {})
    greedy = model.sampler(Greedy(max_new_tokens=NEW_TOKENS))([Request(prompt, seed=0) for prompt in prompts])

    sampler = model.sampler(Sample(max_new_tokens=NEW_TOKENS, temperature=TEMPERATURE))
    requests = [Request(prompt, derive_seed(index)) for index, prompt in enumerate(prompts * SAMPLES_PER_PROMPT)]
    started = time.perf_counter()
    samples = [completion.tokens for completion in sampler(requests)]
    tokens_per_second = sum(map(len, samples)) / (time.perf_counter() - started)

    plain = load_plain_model(workspace).requires_grad_(False)
    equal_count = 0
    for prompt, completion, expected in zip(prompts, greedy, _generate(plain, prompts), strict=True):
        if completion.tokens == expected:
            equal_count += 1
            continue
        # After a tie the two go separate ways, so each token is judged in its own context.
        logits = _logits(plain, prompt, completion.tokens)
        gap = float((logits.amax(-1) - _of_tokens(logits, completion.tokens)).max())
        if not gap <= TIES[dtype] or expected[: len(completion.tokens)] == completion.tokens:
            reason = f"A greedy completion differs from that of transformers' generate, by {gap:.2g} in a logit."
            return CheckResult("fail", reason)

    deviation = _deviation(plain, [request.prompt for request in requests], samples)
    details = {"equal_completions": equal_count, "deviation": deviation}
    if not abs(deviation) <= MAX_DEVIATION:
        reason = f"Samples do not follow the model: their log-probability is off by {deviation:.1f} standard errors."
        return CheckResult("fail", reason, details=details)

    ties = "" if equal_count == PROMPTS else ", and the others part from them at a tie"
    return CheckResult(
        "pass",
        f"{equal_count} of {PROMPTS} greedy completions equal those of transformers' generate{ties}. "
        f"{len(samples)} samples follow the model's distribution.",
        tokens_per_second=tokens_per_second,
        matrix_rate_share=tokens_per_second * 2 * sizes.matrix_weights / matrix_rate(default_device(), dtype),
        details=details,
    )


def _generate(model: Any, prompts: list[Tokens]) -> list[Tokens]:
    """transformers' greedy completion of each prompt, one at a time."""
    completions = []
    for prompt in prompts:
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=PAD_TOKEN
        )
        completions.append(tuple(output[0, len(prompt) :].tolist()))
    return completions


def _deviation(model: Any, prompts: list[Tokens], samples: list[Tokens]) -> float:
    """How far the sampled tokens' log-probability is from its expectation, in standard errors."""
    excess = 0.0
    variance = 0.0
    for prompt, sample in zip(prompts, samples, strict=True):
        logp = (_logits(model, prompt, sample) / TEMPERATURE).log_softmax(-1)  # [tokens, vocabulary]
        centred = logp - (logp.exp() * logp).sum(-1, keepdim=True)
        excess += float(_of_tokens(centred, sample).sum())
        variance += float((logp.exp() * centred.square()).sum())
    return float(excess / variance**0.5)


def _logits(model: Any, prompt: Tokens, completion: Tokens) -> Tensor:
    """The logits that predict each token of the completion. [tokens, vocabulary]"""
    ids = torch.tensor([prompt + completion[:-1]], device=model.device)
    logits: Tensor = model(ids, use_cache=False, logits_to_keep=len(completion)).logits[0]
    return logits


def _of_tokens(values: Tensor, tokens: Tokens) -> Tensor:
    """Each row's value for its token. [tokens, vocabulary] -> [tokens]"""
    return values.gather(1, torch.tensor(tokens, device=values.device)[:, None])[:, 0]
