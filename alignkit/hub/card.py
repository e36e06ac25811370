"""The model card that a run's output carries. It names nothing on the machine that trained it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, hf_hub_download, metadata_load

from alignkit.config.fields import HUB_ID
from alignkit.core.escaping import visible
from alignkit.core.registry import describe_entry
from alignkit.methods import METHODS

#: Stands for the model in the snippet of a card that has not been pushed.
THIS_FOLDER = "path/to/this/folder"
LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Base:
    """The model that was trained further, as the Hub knows it."""

    name: str
    commit: str

    @classmethod
    def of(cls, name: str, commit: str | None) -> "Base | None":
        """None for a local folder, unless that lies in the Hub's cache."""
        if cached := re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", name):
            return cls(cached[1].replace("--", "/"), cached[2])
        return cls(name, commit) if commit else None

    def licence(self) -> dict[str, Any]:
        with suppress(Exception):  # it may have no card, or a malformed one, or be out of reach
            metadata = metadata_load(hf_hub_download(self.name, "README.md", revision=self.commit)) or {}
            licence = {key: metadata[key] for key in LICENCE_KEYS if key in metadata}
            if not str(licence.get("license_link", "http")).startswith("http"):  # a file beside the base model
                licence["license_link"] = f"https://huggingface.co/{self.name}/blob/main/{licence['license_link']}"
            return licence
        return {}


def model_card(
    recipe: Mapping[str, Any], summary: Mapping[str, Any], base: Base | None, is_adapter: bool, place: str = THIS_FOLDER
) -> str:
    """`summary` needs `examples`, `steps` and `eval`. The snippet loads from `place`."""
    name, chosen = recipe["method"]["name"], recipe["hub"].get("license")
    sources, is_own = [source["path"] for source in recipe["data"]["train"]], name not in METHODS
    # A user's own method is not imported for a card.
    method = METHODS[("reward_model" if summary.get("scores_text") else "sft") if is_own else name]
    name = re.sub(r"\W", "_", name.rpartition(":")[2])
    on_hub = list(dict.fromkeys(path for path in sources if HUB_ID.fullmatch(path)))
    licence = {"license": chosen} if chosen else {"license": "unknown"} | (base.licence() if base else {})
    metadata = ModelCardData(
        base_model=base.name if base else None,
        datasets=on_hub or None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag=method.trained_kind.pipeline_tag,
        tags=["alignkit", name, *(["lora"] if is_adapter else [])],
        **licence,
    )
    data = [f"`{path}`" for path in on_hub] + ["data that is not published here"] * (set(sources) != set(on_hub))
    paper = f" [arXiv:{method.paper}](https://arxiv.org/abs/{method.paper})" if method.paper else ""
    quantization = recipe["model"]["quantization"]
    facts = {
        "Base model": f"`{base.name}`, commit `{base.commit}`" if base else "a local model, which is not on the Hub",
        "Licence": f"{licence.get('license_name', licence['license'])}"
        + (", as the base model's" if not chosen and licence["license"] != "unknown" else ""),
        "Method": "One of the author's own." if is_own else f"{describe_entry(method)}{paper}",
        "Data": f"{summary['examples']:,} rows of {' and '.join(data)}",
        "Training": f"{summary['steps']:,} rounds of {recipe['train']['global_batch_size']} rows with alignkit"
        + (f", on base weights quantised to {quantization}" if quantization else ""),
    }
    trust_remote_code = recipe["model"]["trust_remote_code"]
    code = method.usage_example(place, trust_remote_code)
    if code is None:
        code = _snippet(is_adapter, method.trained_kind.gives_scores, base is not None, place)
        if trust_remote_code:
            code = re.sub(r"(Auto\w+\.from_pretrained\(.*)\)", r"\1, trust_remote_code=True)", code)
    lines = [
        f"---\n{metadata.to_yaml()}\n---\n",
        f"# {'LoRA adapter' if is_adapter else 'Model'} trained with `{name}`\n",
        *(f"- **{title}:** {text}" for title, text in facts.items()),
        f"\n```python\n{code}\n```",
    ]
    if figures := summary["eval"]:
        lines += ["\n## Evaluation on held-out rows\n", "| Metric | Value |", "|---|---|"]
        lines += [f"| {_inert(metric)} | {describe(value)} |" for metric, value in figures.items()]
    return visible("\n".join(lines) + "\n")


def write_card(folder: Path, card: str) -> None:
    (folder / "README.md").write_text(card, encoding="utf-8")


def describe(figure: Any) -> str:
    """A number, or an estimate with its interval."""
    if isinstance(figure, Mapping):
        return "{value:.3f} (95% interval {low:.3f} to {high:.3f}, n = {count})".format(**figure)
    return f"{figure:.4g}"


def _snippet(is_adapter: bool, scores_text: bool, base_on_hub: bool, place: str) -> str:
    loader = "AutoModelForSequenceClassification" if scores_text else "AutoModelForCausalLM"
    # The adapter's head takes the place of any that the base model has.
    options = ", num_labels=1, ignore_mismatched_sizes=True" if scores_text and is_adapter else ""
    imports = {"transformers": ["AutoTokenizer"]}
    steps = [f'name = "{place}"', "tokenizer = AutoTokenizer.from_pretrained(name)"]
    if not is_adapter:
        imports["transformers"].append(loader)
        steps.append(f"model = {loader}.from_pretrained(name)")
    elif base_on_hub:
        imports["peft"] = [loader.replace("Auto", "AutoPeft")]
        steps.append(f"model = {imports['peft'][0]}.from_pretrained(name{options})")
    else:
        imports |= {"peft": ["PeftModel"], "transformers": [loader, "AutoTokenizer"]}
        steps.append(f'base = {loader}.from_pretrained("path/to/the/base/model"{options})')
        steps.append("model = PeftModel.from_pretrained(base, name)")
    if is_adapter and not scores_text:
        imports["transformers"].append("GenerationConfig")
        steps.append("model.generation_config = GenerationConfig.from_pretrained(name)  # where answers end")
    header = [f"from {library} import {', '.join(sorted(imports[library]))}" for library in sorted(imports)]
    return "\n".join([*header, "", *steps])


def _inert(text: str) -> str:
    """A metric may carry the name that a user gave to a reward."""
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"
