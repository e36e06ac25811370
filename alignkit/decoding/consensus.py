"""How alike two answers are, and the choice of the one that is most like the others."""

from collections.abc import Sequence
from statistics import fmean

from sacrebleu.metrics import BLEU

from alignkit.core.groups import Tokens

_ON_TOKENS = BLEU(tokenize="none", max_ngram_order=2, effective_order=True)


def token_bleu(tokens: Sequence[int], reference: Sequence[int]) -> float:
    """BLEU-2 on token ids."""
    return float(_ON_TOKENS.sentence_score(" ".join(map(str, tokens)), [" ".join(map(str, reference))]).score) / 100


def consensus(answers: Sequence[Tokens]) -> int:
    """The place of the answer of minimum Bayes risk."""

    def agreement(i: int) -> float:
        return fmean(token_bleu(answers[i], other) for j, other in enumerate(answers) if j != i)

    return max(range(len(answers)), key=agreement) if len(answers) > 1 else 0
