"""A prepared folder's data card, from its manifest. What nobody has said is marked unknown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from alignkit.core.escaping import visible
from alignkit.curation.ledger import REASONS

SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
COLUMNS = {
    "pairs": "`prompt`, `chosen` and `rejected`",
    "rankings": "`prompt`, `completions` and `scores`, of which a higher one is better",
    "unpaired": "`prompt`, `completion` and `label`",
    "sft": "`prompt` and `completion`, or `messages`, or `text`",
    "prompts": "`prompt`",
}


def data_card(manifest: Mapping[str, Any]) -> str:
    options, written, rows = manifest["options"], manifest["written"], manifest["rows"]
    facts = options["card"]
    files = [{"split": split, "path": f"{split}.jsonl"} for split, count in written.items() if count]
    metadata = {
        "license": facts["license"] or "unknown",
        "language": facts["language"],
        "pretty_name": facts["title"],
        "size_categories": [SIZES[max(len(str(sum(written.values()))) - 3, 0)]],
        "source_datasets": sorted({source["path"] for source in manifest["sources"] if source["on_hub"]}),
        "tags": ["alignkit", "trl"],
        "configs": [{"config_name": "default", "data_files": files}],
    }
    lines = [
        f"---\n{yaml.safe_dump({k: v for k, v in metadata.items() if v}, sort_keys=False, allow_unicode=True)}---\n",
        f"# {inert(facts['title'] or 'Prepared data')}\n",
        *([f"{inert(facts['description'])}\n"] if facts["description"] else []),
        f"{written['train']:,} training and {written['test']:,} test rows, with {COLUMNS[options['output']]}.\n",
        *(f"- **Source:** {_source(source)}" for source in manifest["sources"]),
        f"- **Licence:** {inert(facts['license'] or 'unknown')}",
        f"- **Labelled by:** {inert(facts['labelled_by'] or 'unknown')}",
        "\n## Steps\n",
        *(f"- {step}" for step in _steps(manifest)),
        f"\n## Counts\n\nOf {rows['read']:,} source rows, {rows['used']:,} are used and {rows['rejected']:,} rejected.",
    ]
    if manifest["rejected"]:
        lines += ["\n| Rows | Reason |", "|---|---|"]
        lines += [f"| {count:,} | `{reason}`: {REASONS[reason]} |" for reason, count in manifest["rejected"].items()]
    lines += _votes(manifest["votes"]) if manifest["votes"] else ()
    lines.append("\n## Known biases\n")
    if bias := manifest["longer_answer_wins"]:
        lines.append("- The longer answer wins {value:.1%} of the pairs (95%: {low:.1%} to {high:.1%}).".format(**bias))
    lines.append(f"- {inert(facts['known_biases'] or 'Other biases: unknown. The content was not screened.')}")
    return visible("\n".join(lines) + "\n")


def _source(source: Mapping[str, Any]) -> str:
    keys = "".join(f", {key} {inert(source[key])}" for key in ("name", "split", "revision", "where") if key in source)
    return f"{inert(source['path'])}{'' if source['on_hub'] else ' (local)'}{keys}: {source['rows']:,} rows"


def _steps(manifest: Mapping[str, Any]) -> Iterator[str]:
    options = manifest["options"]
    if options["mask"]:
        yield f"Masked: {' and '.join(options['mask'])}, of well-known forms only."
    if manifest["votes"]:
        yield "Each comparison goes by the commonest vote. A tie is no win."
    if options["output"] == "pairs":
        which = "every two with unequal scores" if options["pairs"] == "all" else "the best against the worst"
        margin = (
            f", at a margin of at least {options['min_margin']:g} where rows have scores"
            if options["min_margin"]
            else ""
        )
        yield f"Pairs: of a prompt's answers, {which}{margin}."
    near = f", and near duplicates from a similarity of {options['near_duplicates']}" * bool(options["near_duplicates"])
    yield f"Dropped: empty and equal answers, contradictions, duplicates{near}."
    if manifest["excluded"]:
        yield f"Dropped: rows with a prompt of {inert(', '.join(manifest['excluded']))}."
    if options["test_fraction"]:
        share = f"{100 * options['test_fraction']:g}%"
        yield f"Split: {share} of the opening prompts are held out, by seed {options['seed']}."
    else:
        yield "Split: as in the sources."


def _votes(votes: Mapping[str, Any]) -> Iterator[str]:
    yield "\n## Votes\n"
    for key in ("votes", "majorities"):
        yield "- {}: {first:,} for the first answer, {second:,} for the second, {tie:,} ties.".format(
            key.capitalize(), **votes[key]
        )
    if votes.get("krippendorff_alpha") is not None:
        yield "- Two annotators agree in {agreement:.1%}; Krippendorff's alpha is {krippendorff_alpha:.2f}.".format(
            **votes
        )
    if ratings := votes.get("model_ratings"):
        yield "\n| Model | Rating | 95% interval | Votes |\n|---|---|---|---|"
        for name, rating in ratings.items():
            yield "| {} | {value:.0f} | {low:.0f} to {high:.0f} | {count:,} |".format(inert(name), **rating)


def inert(text: str) -> str:
    """Users' text must not become Markdown, HTML or a terminal's escape."""
    return re.sub(r"([\\`*_\[\]<>|#&!~$])", r"\\\1", visible(" ".join(text.split())))
