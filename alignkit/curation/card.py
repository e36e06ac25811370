"""Write a prepared folder's data card from its manifest. What nobody has said is marked unknown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from alignkit.core.escaping import visible
from alignkit.curation.ledger import REASONS

#: The Hub's size categories. The first ends at three digits, and each later one has one digit more.
SIZE_CATEGORIES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
OUTPUT_COLUMNS = {
    "pairs": "`prompt`, `chosen` and `rejected`",
    "rankings": "`prompt`, `completions` and `scores`, of which a higher one is better",
    "unpaired": "`prompt`, `completion` and `label`",
    "sft": "`prompt` and `completion`, or `messages`, or `text`",
    "prompts": "`prompt`",
}

Manifest = Mapping[str, Any]


def data_card(manifest: Manifest) -> str:
    """The text of `README.md`, with the Hub's metadata at the top."""
    metadata = yaml.safe_dump(_metadata(manifest), sort_keys=False, allow_unicode=True)
    lines = [f"---\n{metadata}---\n"]
    lines += _overview(manifest)
    lines.append("\n## Steps\n")
    lines += [f"- {step}" for step in _steps(manifest)]
    lines += _counts(manifest)
    if manifest["votes"]:
        lines += _votes(manifest["votes"])
    lines += _biases(manifest)
    return visible("\n".join(lines) + "\n")


def inert(text: str) -> str:
    """A user's text on one line, escaped so that it cannot become Markdown, HTML or a terminal's escape sequence."""
    one_line = " ".join(text.split())
    return re.sub(r"([\\`*_\[\]<>|#&!~$])", r"\\\1", visible(one_line))


def _metadata(manifest: Manifest) -> dict[str, Any]:
    facts = manifest["options"]["card"]
    written = manifest["written"]
    data_files = [{"split": split, "path": f"{split}.jsonl"} for split, count in written.items() if count]
    digits = len(str(sum(written.values())))
    metadata = {
        "license": facts["license"] or "unknown",
        "language": facts["language"],
        "pretty_name": facts["title"],
        "size_categories": [SIZE_CATEGORIES[max(digits - 3, 0)]],
        "source_datasets": sorted({source["path"] for source in manifest["sources"] if source["on_hub"]}),
        "tags": ["alignkit", "trl"],
        "configs": [{"config_name": "default", "data_files": data_files}],
    }
    return {key: value for key, value in metadata.items() if value}


def _overview(manifest: Manifest) -> Iterator[str]:
    facts = manifest["options"]["card"]
    written = manifest["written"]
    columns = OUTPUT_COLUMNS[manifest["options"]["output"]]
    yield f"# {inert(facts['title'] or 'Prepared data')}\n"
    if facts["description"]:
        yield f"{inert(facts['description'])}\n"
    yield f"{written['train']:,} training and {written['test']:,} test rows, with {columns}.\n"
    for source in manifest["sources"]:
        yield f"- **Source:** {_source(source)}"
    yield f"- **Licence:** {inert(facts['license'] or 'unknown')}"
    yield f"- **Labelled by:** {inert(facts['labelled_by'] or 'unknown')}"


def _source(source: Mapping[str, Any]) -> str:
    text = inert(source["path"])
    if not source["on_hub"]:
        text += " (local)"
    for key in ("name", "split", "revision", "where"):
        if key in source:
            text += f", {key} {inert(source[key])}"
    return f"{text}: {source['rows']:,} rows"


def _steps(manifest: Manifest) -> Iterator[str]:
    """One sentence for each thing that was done to the rows."""
    options = manifest["options"]
    if options["mask"]:
        yield f"Masked: {' and '.join(options['mask'])}, of well-known forms only."
    if manifest["votes"]:
        yield "Each comparison goes by the commonest vote. A tie is no win."
    if options["output"] == "pairs":
        pairing = "every two with unequal scores" if options["pairs"] == "all" else "the best against the worst"
        if options["min_margin"]:
            pairing += f", at a margin of at least {options['min_margin']:g} where rows have scores"
        yield f"Pairs: of a prompt's completions, {pairing}."

    dropped = "empty and equal completions, contradictions, duplicates"
    if options["near_duplicates"]:
        dropped += f", and near duplicates from a similarity of {options['near_duplicates']}"
    yield f"Dropped: {dropped}."
    if manifest["excluded"]:
        yield f"Dropped: rows with a prompt of {inert(', '.join(manifest['excluded']))}."

    if options["test_fraction"]:
        percentage = 100 * options["test_fraction"]
        yield f"Split: {percentage:g}% of the opening prompts are held out, by seed {options['seed']}."
    else:
        yield "Split: as in the sources."


def _counts(manifest: Manifest) -> Iterator[str]:
    rows = manifest["rows"]
    yield "\n## Counts\n"
    yield f"Of {rows['read']:,} source rows, {rows['used']:,} are used and {rows['rejected']:,} rejected."
    if manifest["rejected"]:
        yield "\n| Rows | Reason |\n|---|---|"
        for reason, count in manifest["rejected"].items():
            yield f"| {count:,} | `{reason}`: {REASONS[reason]} |"


def _votes(votes: Mapping[str, Any]) -> Iterator[str]:
    yield "\n## Votes\n"
    for key in ("votes", "majorities"):
        counts = votes[key]
        yield (
            f"- {key.capitalize()}: {counts['first']:,} for the first completion, {counts['second']:,} for the "
            f"second, {counts['tie']:,} ties."
        )
    alpha = votes.get("krippendorff_alpha")
    if alpha is not None:
        yield f"- Two annotators agree in {votes['agreement']:.1%}; Krippendorff's alpha is {alpha:.2f}."
    if votes.get("model_ratings"):
        yield "\n| Model | Rating | 95% interval | Votes |\n|---|---|---|---|"
        for model, rating in votes["model_ratings"].items():
            interval = f"{rating['low']:.0f} to {rating['high']:.0f}"
            yield f"| {inert(model)} | {rating['value']:.0f} | {interval} | {rating['count']:,} |"


def _biases(manifest: Manifest) -> Iterator[str]:
    yield "\n## Known biases\n"
    if share := manifest["longer_answer_wins"]:
        interval = f"{share['low']:.1%} to {share['high']:.1%}"
        yield f"- The longer completion wins {share['value']:.1%} of the pairs (95%: {interval})."
    known_biases = manifest["options"]["card"]["known_biases"]
    yield f"- {inert(known_biases or 'Other biases: unknown. The content was not screened.')}"
