"""An audit of data as tables and lines of text, for the terminal and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

from alignkit.evaluation.tables import Table

#: The most characters of a user's text that a finding quotes.
QUOTED_CHARACTERS = 80


def audit_tables(audit: Mapping[str, Any]) -> Iterator[Table]:
    """The tables of an `audit.json`: row counts, lengths, and votes and ratings if the data has any."""
    yield _counts_table(audit)
    yield _lengths_table(audit)
    if audit["votes"]:
        yield _votes_table(audit)
        if ratings := audit["votes"].get("model_ratings"):
            yield _ratings_table(ratings)


def finding_lines(audit: Mapping[str, Any]) -> Iterator[str]:
    """An audit's findings and notes, each followed by its examples."""
    for title, key in (("Finding", "findings"), ("Note", "notes")):
        for finding in audit[key]:
            yield f"{title}: {finding['name']} ({finding['count']:,}): {finding['meaning']}"
            for example in finding["examples"]:
                parts = [example["place"], example["detail"]]
                if example["text"]:  # quoted, so that it can neither steer the terminal nor pass for our output
                    parts.append(repr(example["text"][:QUOTED_CHARACTERS]))
                yield "    " + ": ".join(filter(None, parts))
    if not audit["findings"]:
        yield "No findings."


def _counts_table(audit: Mapping[str, Any]) -> Table:
    rows = []
    for name, split in audit["splits"].items():
        rows.append([name, f"{split['rows']:,}", f"{split['clean']:,}", _percentage(split["longer_answer_wins"])])
    return Table([f"{audit['rows_read']:,} source rows give", "Rows", "Clean", "The longer completion wins"], rows)


def _lengths_table(audit: Mapping[str, Any]) -> Table:
    rows = []
    for name, split in audit["splits"].items():
        for part, quantiles in split["lengths"].items():
            rows.append([f"{name}, {part} ({split['measured']:,} rows)", *map(str, quantiles.values())])
    return Table([f"In {audit['unit']}", "min", "median", "p95", "max"], rows)


def _votes_table(audit: Mapping[str, Any]) -> Table:
    votes = audit["votes"]
    rows = []
    for key in ("votes", "majorities"):
        rows.append([key, "{first:,} first, {second:,} second, {tie:,} ties".format(**votes[key])])
    rows.append(["the first position wins", _percentage(audit["first_position_wins"])])
    for key in ("agreement", "krippendorff_alpha"):
        if votes.get(key) is not None:
            rows.append([key, f"{votes[key]:.3f}"])
    return Table(["Votes", ""], rows)


def _ratings_table(ratings: Mapping[str, Mapping[str, float]]) -> Table:
    rows = []
    for model, rating in ratings.items():
        rows.append([model, "{value:.0f} [{low:.0f}, {high:.0f}] n={count}".format(**rating)])
    return Table(["Model", "Rating"], rows)


def _percentage(estimate: Mapping[str, float] | None) -> str:
    if not estimate:
        return ""
    return "{value:.1%} [{low:.1%}, {high:.1%}] n={count:,}".format(**estimate)
