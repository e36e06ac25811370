"""The output folder of `alignkit eval`: check it, run the evaluation, and write the results into it."""

from pathlib import Path
from typing import Any

from alignkit.api.evaluate.evaluation import REFERENCES, Evaluation
from alignkit.api.evaluate.generations import names_file
from alignkit.config.comparison import Comparison
from alignkit.core.errors import UserError
from alignkit.core.files import json_line, locked, read_versioned, require_unused, write_json, write_text
from alignkit.data.sources import DatasetReader
from alignkit.evaluation.report import REPORT, write_report
from alignkit.evaluation.results import COMPLETIONS, EVALUATION, FORMAT_VERSION


def evaluate_into(folder: Path, options: Comparison) -> dict[str, Any]:
    """Run an evaluation and return its `eval.json`. Nothing is written until every check has passed."""
    options = options.with_each_decoder(names_file)
    if REFERENCES in options.models:
        raise UserError(
            f"`{REFERENCES}` names the data's own completions. Give the candidate another name: models.NAME=..."
        )
    dataset = DatasetReader(options.data, "test")
    _require_new_or_same_rows(folder, dataset)
    evaluation = Evaluation(options, dataset, folder)

    header = {"format_version": FORMAT_VERSION, "data": dataset.label, "data_fingerprint": dataset.fingerprint}
    result_path = folder / EVALUATION
    with locked(folder):
        if not result_path.is_file():  # it marks the folder, so that an interrupted evaluation can continue
            write_json(result_path, header | {"rows": 0, "systems": {}, "notes": ["It has not finished."]})
        result = header | evaluation.run()
        write_text(folder / COMPLETIONS, "".join(map(json_line, evaluation.completion_rows())))
        write_json(result_path, result)
        write_report([folder], folder / REPORT)
    return {"output_dir": str(folder), **result}


def _require_new_or_same_rows(folder: Path, dataset: DatasetReader) -> None:
    if not (folder / EVALUATION).is_file():
        require_unused(folder)
        return
    earlier = read_versioned(folder / EVALUATION, FORMAT_VERSION, data=str, data_fingerprint=str)
    if earlier["data_fingerprint"] != dataset.fingerprint:
        raise UserError(f"{folder} holds an evaluation on other rows, of {earlier['data']}. Choose another folder.")
