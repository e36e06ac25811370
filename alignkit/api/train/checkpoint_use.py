"""What a run stores before its first step, so that checkpoints can serve as models: its own, and those that it uses."""

from pathlib import Path

from peft import PeftModel

from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.core.errors import UserError
from alignkit.distributed.context import DistributedContext
from alignkit.engine.run import Run
from alignkit.hub.export_template import TEMPLATE, auto_class_of, template_summary, write_template
from alignkit.models.adapters import TRAINED
from alignkit.models.checkpoint_models import UsedCheckpoints


def prepare_checkpoint_use(
    resolved: ResolvedRecipe, run: Run, folder: Path, num_rows: int, ranks: DistributedContext
) -> None:
    """Copy the checkpoints that the recipe names into the run's `folder`, and write its export template.

    All ranks call this, once the folder is locked and has the run's record.
    """
    used = resolved.used_checkpoints
    _require_same_steps(used, ranks)
    ranks.on_main(used.copy_into_run)
    _name_copies_as_bases(used, run, folder)
    ranks.on_main(lambda: _write_template(resolved, run, folder, num_rows))


def _require_same_steps(used: UsedCheckpoints, ranks: DistributedContext) -> None:
    """Each rank looks for a running run's newest checkpoint by itself, and one may have been saved meanwhile."""
    steps_by_rank = ranks.gather({name: model.step for name, model in used.by_name.items()})
    for steps in steps_by_rank:
        if steps != steps_by_rank[0]:
            names = ", ".join(steps or steps_by_rank[0])
            raise UserError(f"{names}: the ranks found different checkpoints. Run again, or name one's own folder.")


def _name_copies_as_bases(used: UsedCheckpoints, run: Run, folder: Path) -> None:
    """Let an adapter on a checkpoint's weights name the run's copy of them, since the cache may be emptied."""
    copies = {str(model.export): str(model.export_in(folder)) for model in used.by_name.values()}
    for learner in run.learners.values():
        model = learner.network.model
        if isinstance(model, PeftModel):
            config = model.peft_config[TRAINED]
            if config.base_model_name_or_path in copies:
                config.base_model_name_or_path = copies[config.base_model_name_or_path]


def _write_template(resolved: ResolvedRecipe, run: Run, folder: Path, num_rows: int) -> None:
    kind = resolved.kind
    source = resolved.source
    network = run.policy.network
    module_files = dict(kind.exported_modules)
    for component in resolved.components:
        module_files.update(component.exported_modules)

    def add_files(files: Path) -> None:
        kind.write_files(files, source, resolved.tokenizer)
        for component in resolved.components:
            component.write_files(files)

    summary = template_summary(resolved.recipe, source, kind, network.dtype, num_rows)
    auto_class = auto_class_of(kind, source)
    write_template(folder / TEMPLATE, network, resolved.tokenizer, module_files, add_files, auto_class, summary)
