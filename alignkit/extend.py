"""What a user's own method or decoder is written with. These names are public: see docs/extending.md."""

from alignkit.core.batch import Batch
from alignkit.core.terms import Loss, Term, Terms, answers, pairs, rows, tokens
from alignkit.data.selection import RowNeeds
from alignkit.decoding.decoder import StepwiseDecoder
from alignkit.engine.learner import Update
from alignkit.engine.method import Method, Updates
from alignkit.engine.run import Run
from alignkit.methods.preference.pairwise import PairwiseMethod, pair_metrics

__all__ = [
    "Batch",
    "Loss",
    "Method",
    "PairwiseMethod",
    "RowNeeds",
    "Run",
    "StepwiseDecoder",
    "Term",
    "Terms",
    "Update",
    "Updates",
    "answers",
    "pair_metrics",
    "pairs",
    "rows",
    "tokens",
]
