"""What each source of `data.train` contributes to an epoch, for `alignkit check`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from alignkit.data.ordering import rows_per_epoch
from alignkit.data.selection import Selector
from alignkit.data.sources import DatasetReader
from alignkit.data.tokenised import items, select

#: Of a source with more rows than this, an evenly spaced sample is tokenised, and its figures are estimates.
SAMPLE_ROWS = 2000


@dataclass(frozen=True)
class SourceShare:
    """One source's part in an epoch."""

    #: What messages call the source.
    label: str
    weight: float
    #: Its rows that are not dropped.
    rows: int
    #: The rows that it gives to an epoch, counting a row each time that it is seen.
    epoch_rows: int
    #: The tokens of these rows, in prompts and completions.
    epoch_tokens: int
    #: Whether the figures come from a sample of its rows.
    is_estimate: bool


def source_share(source: DatasetReader, num_rows: int, selector: Selector) -> SourceShare:
    """Measure a source of `num_rows` rows. It has a sample of its own, since a small source may have a large weight."""
    stride = max(math.ceil(num_rows / SAMPLE_ROWS), 1)
    sampled = 0
    lengths = []
    for item in islice(items([source]), 0, None, stride):
        sampled += 1
        group, _ = select(selector, item)
        if group is not None:
            lengths.append(len(group.prompt) + sum(len(answer.tokens) for answer in group.answers))

    kept_rows = round(num_rows * len(lengths) / sampled) if lengths else 0
    (epoch_rows,) = rows_per_epoch([kept_rows], [source.weight])
    epoch_tokens = round(epoch_rows * sum(lengths) / len(lengths)) if lengths else 0
    return SourceShare(source.label, source.weight, kept_rows, epoch_rows, epoch_tokens, is_estimate=stride > 1)


def share_lines(shares: Sequence[SourceShare]) -> Iterator[str]:
    """A table with one line for each source."""
    all_rows = max(sum(share.epoch_rows for share in shares), 1)
    all_tokens = max(sum(share.epoch_tokens for share in shares), 1)
    about = "about " if any(share.is_estimate for share in shares) else ""
    yield f"  an epoch has {about}{all_rows} rows:"
    yield f"  {'rows':>10}{'weight':>8}{'per epoch':>11}{'of rows':>9}{'of tokens':>11}  source"
    for share in shares:
        counts = f"{share.rows:>10}{share.weight:>8g}{share.epoch_rows:>11}"
        yield f"  {counts}{share.epoch_rows / all_rows:>9.1%}{share.epoch_tokens / all_tokens:>11.1%}  {share.label}"
