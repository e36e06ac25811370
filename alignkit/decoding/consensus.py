"""The similarity of two completions, and the choice of the completion that is most like the others."""

from collections.abc import Sequence
from statistics import fmean

from sacrebleu.metrics import BLEU

from alignkit.core.groups import Tokens

_BLEU_2 = BLEU(tokenize="none", max_ngram_order=2, effective_order=True)


def token_bleu(tokens: Sequence[int], reference: Sequence[int]) -> float:
    """BLEU-2 of `tokens` against `reference`, computed on token ids. It lies between 0 and 1."""
    hypothesis_text = " ".join(map(str, tokens))
    reference_text = " ".join(map(str, reference))
    return float(_BLEU_2.sentence_score(hypothesis_text, [reference_text]).score) / 100


def consensus(completions: Sequence[Tokens]) -> int:
    """Minimum Bayes risk decoding: the index of the completion with the highest mean BLEU against the others."""
    if len(completions) <= 1:
        return 0

    def mean_bleu(index: int) -> float:
        others = [*completions[:index], *completions[index + 1 :]]
        return fmean(token_bleu(completions[index], other) for other in others)

    return max(range(len(completions)), key=mean_bleu)
