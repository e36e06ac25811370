"""Tokenise a run's rows, and say what the user should know about them before weights load."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.core.groups import Group
from alignkit.data.tokenised import Tokenised, tokenise, tokens_fingerprint

logger = logging.getLogger(__name__)


def load_rows(resolved: ResolvedRecipe, key: str) -> Tokenised:
    """Tokenise the rows of `data.train` or `data.eval`, as `key` says, and log what became of them."""
    rows = tokenise(resolved.datasets[key], resolved.selector, resolved.recipe.data.num_proc)
    tally = rows.tally
    tally.require_enough(f"data.{key}", resolved.recipe.data.max_dropped)
    resolved.require_columns(rows.columns, f"data.{key}")
    dropped = "".join(f", {count} dropped ({reason})" for reason, count in (tally.left_out + tally.dropped).items())
    notes = "".join(f", {count} {note}" for note, count in tally.notes.items())
    logger.info("data.%s: %d rows%s%s", key, len(rows), notes, dropped)
    for warning in (*rows.column_warnings, *tally.warnings()):
        logger.warning("data.%s: %s", key, warning)
    return rows


def warn_of_overlap(train: Tokenised, held_out: Tokenised) -> None:
    """Warn if held-out rows are training rows too. Only training rows with a held-out prompt are read."""
    sharing_a_prompt = np.flatnonzero(np.isin(train.prompt_keys, held_out.prompt_keys))
    for warning in overlap_warnings((train[int(index)] for index in sharing_a_prompt), held_out):
        logger.warning("%s", warning)


def overlap_warnings(train: Iterable[Group], held_out: Iterable[Group]) -> Iterator[str]:
    """Yield a warning if held-out rows have the same tokens as training rows."""
    trained = set(map(tokens_fingerprint, train))
    repeated = [group.origin for group in held_out if tokens_fingerprint(group) in trained] if trained else []
    if repeated:
        yield (
            f"data.eval: {len(repeated)} of its rows are training rows too (first: {repeated[0]}), so its metrics "
            "will flatter the model. Split the rows with `alignkit data prepare`."
        )
