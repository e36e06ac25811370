"""What a user's own method or decoder is written with. These names are public: see docs/extending.md."""

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Term, answers, pairs, tokens
from alignkit.data.selection import RowNeeds
from alignkit.decoding.decoder import StepwiseDecoder
from alignkit.engine.method import Method
from alignkit.engine.player import Update
from alignkit.methods.preference.pairwise import PairwiseMethod, pair_metrics

__all__ = [
    "Batch",
    "Loss",
    "Method",
    "PairwiseMethod",
    "RowNeeds",
    "StepwiseDecoder",
    "Term",
    "Update",
    "answers",
    "pair_metrics",
    "pairs",
    "tokens",
]
