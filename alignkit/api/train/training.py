"""Run a job: check everything, then load weights, train and export."""

import gc
import logging
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from alignkit.api.publish.publishing import check_push, push_result
from alignkit.api.train.assembly import assemble
from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.api.train.run_folder import RunFolder
from alignkit.api.train.training_rows import load_rows, warn_of_overlap
from alignkit.core.errors import UserError
from alignkit.core.files import locked
from alignkit.core.hashing import file_fingerprint
from alignkit.data.rendering.template import DATE_KEY
from alignkit.data.step_batches import StepBatches
from alignkit.data.tokenised import Tokenised
from alignkit.distributed.context import DistributedContext, peak_memory_mb, strategy_name
from alignkit.engine.checkpoints import Checkpoints, checkpoint_path
from alignkit.engine.evaluator import Evaluator
from alignkit.engine.run import Run
from alignkit.engine.tracking import Tracker
from alignkit.engine.trainer import Trainer
from alignkit.evaluation.report import REPORT, write_report
from alignkit.hub.card import Base, model_card, write_card
from alignkit.hub.export import export, write_generation_config
from alignkit.hub.finished import as_discriminator
from alignkit.models.exports import record_exports
from alignkit.models.loading import compute_dtype
from alignkit.models.locate import DISCRIMINATOR, run_record
from alignkit.research.diffusion.config import write_design
from alignkit.research.diffusion.report_sample import write_sample
from alignkit.research.gan.components import Adversary

logger = logging.getLogger(__name__)

LIBRARIES = ("alignkit", "torch", "transformers", "peft", "accelerate", "trl")


def run_training(resolved: ResolvedRecipe) -> dict[str, Any]:
    ranks = DistributedContext()
    today = ranks.on_main(lambda: resolved.today)
    if today != resolved.today:  # this rank started on the other side of midnight
        resolved = ResolvedRecipe(resolved.given_recipe, today)
    folder = RunFolder(resolved)
    with ExitStack() as stack:
        if (summary := ranks.on_main(folder.inspect)) is None:
            data = {key: ranks.main_first(partial(load_rows, resolved, key)) for key in resolved.sources}
            ranks.on_main(lambda: stack.enter_context(locked(folder.path)))
            # Another job may have used the folder while this one was tokenising.
            summary = ranks.on_main(folder.inspect) or _train(resolved, data, folder, ranks)
            gc.collect()  # a pipeline's next stage needs the memory
        elif ranks.on_main(folder.damaged_exports):
            ranks.on_main(lambda: stack.enter_context(locked(folder.path)))
            _export_again(resolved, summary, folder, ranks)
            gc.collect()
        else:
            logger.info("%s has finished already: nothing is trained or evaluated again.", folder.path)
        if ranks.is_main and not (folder.path / REPORT).exists():
            write_report([folder.path], folder.path / REPORT)
        pushed = ranks.on_main(lambda: push_result(resolved, folder.path))
    return {"output_dir": str(folder.path), **summary, **({"pushed": pushed} if pushed else {})}


def _train(
    resolved: ResolvedRecipe, data: dict[str, Tokenised], folder: RunFolder, ranks: DistributedContext
) -> dict[str, Any]:
    recipe, options = resolved.recipe, resolved.recipe.train
    rounds = {key: StepBatches(rows, options.global_batch_size, options.seed) for key, rows in data.items()}
    tokens_changed = ranks.on_main(lambda: folder.require_same_tokens(data["train"].fingerprint))
    template_date = resolved.template_defaults[DATE_KEY] if resolved.renderer.chat.template.reads_date else None
    if template_date:
        logger.info("The chat template writes the date: data.chat_template_kwargs.%s=%s", DATE_KEY, template_date)
    evaluator = None
    if held_out := data.get("eval"):
        ranks.on_main(lambda: warn_of_overlap(data["train"], data["eval"]))
        own = resolved.metrics(any(group.pairs for group in held_out))
        others = partial(resolved.held_out.measure, folder.path) if resolved.held_out else None
        evaluator = Evaluator(rounds["eval"], own, options.seed, others)
    new_tokens = resolved.new_tokens(data["train"].vocabulary())
    logger.info("Training %s.", resolved.trained_weights(new_tokens))

    dtype = compute_dtype(recipe.model, ranks.device)
    with ranks.accelerator(recipe, dtype, folder.path) as accelerator:
        ranks.on_main(lambda: check_push(resolved, claim=True))
        ranks.on_each(folder.require_shared)
        run = assemble(resolved, data["train"], new_tokens, accelerator, ranks)
        ranks.on_main(lambda: folder.begin(data["train"].fingerprint, tokens_changed))
        tracker, plain = Tracker(folder.path, accelerator), recipe.model_dump(mode="json")
        ranks.on_main(lambda: tracker.start(options.report_to, plain))
        checkpoints = Checkpoints(folder.checkpoints, run.learners, ranks, options.save_total_limit)
        loop = Trainer(resolved.method, run, options, rounds["train"], evaluator, checkpoints, tracker, ranks)
        loop.train()
        if resolved.design:
            write_sample(run, resolved.design, next(iter(held_out or data["train"])), folder.path)

        facts = {"examples": len(data["train"]), "steps": loop.progress.step, "eval": loop.figures}
        facts["scores_text"] = resolved.method.trains_classifier
        rival = resolved.adversary and _export_rival(
            resolved.adversary, run, plain, facts, folder.path / DISCRIMINATOR, ranks
        )
        _export_model(resolved, run, plain, facts, folder.output, ranks)
        strategy = strategy_name(accelerator)

    optional = {
        DISCRIMINATOR: rival,
        "scores_text": resolved.method.trains_classifier,
        "stop_reason": loop.progress.stop_reason,
        "tokens_changed": tokens_changed,
        "template_date": template_date and str(template_date),
        "first_rows": data["train"].tally.examples,
        "eval_examples": held_out and len(held_out),
        "eval_dropped": held_out and dict(held_out.tally.left_out + held_out.tally.dropped),
        "eval_notes": resolved.held_out and resolved.held_out.notes,
        "eval_on_start": loop.progress.eval_on_start,
    }
    summary = {
        "method": recipe.method.name.rpartition(":")[2],
        "world_size": ranks.size,
        "backend": strategy,
        "device": torch.cuda.get_device_name() if ranks.device.type == "cuda" else "cpu",
        "dtype": str(dtype).removeprefix("torch."),
        "packed": run.policy.network.packed,
        "micro_batch_tokens": run.policy.budget,
        "steps": loop.progress.step,
        "examples": len(data["train"]),
        "dropped": dict(data["train"].tally.left_out + data["train"].tally.dropped),
        "flagged": dict(data["train"].tally.notes),
        "train_seconds": round(loop.progress.train_seconds, 3),
        "peak_memory_mb": max(ranks.gather(peak_memory_mb(ranks.device))),
        **{key: value for key, value in optional.items() if value},
        "eval": loop.figures,
        "versions": {name: version(name) for name in LIBRARIES},
        "base_model": resolved.files.base,
        "model_revision": resolved.files.commit,
    }
    return ranks.on_main(lambda: folder.finish(summary))


def _export_again(
    resolved: ResolvedRecipe, summary: dict[str, Any], folder: RunFolder, ranks: DistributedContext
) -> None:
    """Write a finished run's missing or damaged exports from its last checkpoint. Nothing is trained or evaluated."""
    damaged = ranks.on_main(folder.damaged_exports)
    if not damaged:  # another job has just done it
        return
    damage = " and ".join(damaged.values())
    checkpoint_is_gone = UserError(
        f"{damage}, and the checkpoint of the last step is missing or damaged too. Restore either from a copy, or "
        f"delete {folder.path / 'summary.json'} and run this again to repeat the steps that no checkpoint holds."
    )
    if not ranks.on_main(checkpoint_path(folder.checkpoints, summary["steps"]).is_dir):
        raise checkpoint_is_gone
    logger.warning("%s. Exporting again from the last checkpoint.", damage)

    rows = ranks.main_first(partial(load_rows, resolved, "train"))
    dtype = compute_dtype(resolved.recipe.model, ranks.device)
    recipe = run_record(folder.path)["recipe"]
    with ranks.accelerator(resolved.recipe, dtype, folder.path) as accelerator:
        run = assemble(resolved, rows, resolved.new_tokens(rows.vocabulary()), accelerator, ranks)
        progress = Checkpoints(folder.checkpoints, run.learners, ranks, keep=None).restore()
        if progress is None or progress["step"] != summary["steps"]:
            raise checkpoint_is_gone
        for output in damaged:
            ranks.on_main(partial(folder.set_aside, output))
            if resolved.adversary and output.name == DISCRIMINATOR:
                _export_rival(resolved.adversary, run, recipe, summary, output, ranks)
            else:
                _export_model(resolved, run, recipe, summary, output, ranks)
            ranks.on_main(partial(record_exports, folder.path, [output]))


def _export_model(
    resolved: ResolvedRecipe,
    run: Run,
    recipe: dict[str, Any],
    facts: dict[str, Any],
    output: Path,
    ranks: DistributedContext,
) -> None:
    """Write the trained adapter or model. `facts` are the entries of the summary that its card shows."""

    def add_files(folder: Path) -> None:
        if not (resolved.method.trains_classifier or resolved.method.trains_encoder):
            write_generation_config(folder, resolved.files, resolved.tokenizer)
        if resolved.retrieval:
            resolved.retrieval.write(folder)
        if resolved.design:
            write_design(resolved.design, folder)
        base = Base.of(resolved.files.base, resolved.files.commit)
        write_card(folder, model_card(recipe, facts, base, is_adapter=resolved.recipe.model.lora is not None))

    export(run.policy.strategy, resolved.tokenizer, output, ranks, add_files)


def _export_rival(
    adversary: Adversary,
    run: Run,
    recipe: dict[str, Any],
    facts: dict[str, Any],
    output: Path,
    ranks: DistributedContext,
) -> dict[str, Any]:
    """Returns the summary's entries that are other for it than for the generator."""
    files = adversary.files
    own: dict[str, Any] = {"base_model": files.base, "model_revision": files.commit, "eval": {}}

    def add_card(folder: Path) -> None:
        base, is_adapter = Base.of(files.base, files.commit), adversary.model.lora is not None
        write_card(folder, model_card(as_discriminator(recipe), facts | own, base, is_adapter))

    export(run.rivals[DISCRIMINATOR].strategy, adversary.tokenizer, output, ranks, add_card)
    return own | {"card_fingerprint": ranks.on_main(lambda: file_fingerprint(output / "README.md"))}
