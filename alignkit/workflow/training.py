"""Run a job: check everything, then load weights, train and export."""

import gc
import logging
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from alignkit.core.errors import UserError
from alignkit.core.files import locked
from alignkit.core.hashing import file_fingerprint
from alignkit.data.rendering.template import DATE_KEY
from alignkit.data.rounds import Rounds
from alignkit.data.tokenised import Tokenised
from alignkit.engine.checkpoints import Checkpoints, checkpoint_path
from alignkit.engine.cluster import Cluster, backend_name, peak_memory_mb
from alignkit.engine.evaluator import Evaluator
from alignkit.engine.loop import Loop
from alignkit.engine.run import Run
from alignkit.engine.tracking import Tracker
from alignkit.evaluation.report import REPORT, write_report
from alignkit.hub.card import Base, model_card, write_card
from alignkit.hub.export import export, write_generation_config
from alignkit.hub.finished import as_discriminator
from alignkit.methods.diffusion.records import write_design
from alignkit.models.exports import record_exports
from alignkit.models.loading import compute_dtype
from alignkit.models.locate import DISCRIMINATOR, run_record
from alignkit.workflow.adversary import Adversary
from alignkit.workflow.assembly import assemble
from alignkit.workflow.denoising import write_sample
from alignkit.workflow.job import Job
from alignkit.workflow.publishing import check_push, push_result
from alignkit.workflow.run_folder import RunFolder
from alignkit.workflow.training_rows import load_rows, warn_of_overlap

logger = logging.getLogger(__name__)

LIBRARIES = ("alignkit", "torch", "transformers", "peft", "accelerate", "trl")


def run_job(job: Job) -> dict[str, Any]:
    cluster = Cluster()
    today = cluster.on_main(lambda: job.today)
    if today != job.today:  # this rank started on the other side of midnight
        job = Job(job.given_recipe, today)
    folder = RunFolder(job)
    with ExitStack() as stack:
        if (summary := cluster.on_main(folder.inspect)) is None:
            data = {key: cluster.main_first(partial(load_rows, job, key)) for key in job.sources}
            cluster.on_main(lambda: stack.enter_context(locked(folder.path)))
            # Another job may have used the folder while this one was tokenising.
            summary = cluster.on_main(folder.inspect) or _train(job, data, folder, cluster)
            gc.collect()  # a pipeline's next stage needs the memory
        elif cluster.on_main(folder.damaged_exports):
            cluster.on_main(lambda: stack.enter_context(locked(folder.path)))
            _export_again(job, summary, folder, cluster)
            gc.collect()
        else:
            logger.info("%s has finished already: nothing is trained or evaluated again.", folder.path)
        if cluster.is_main and not (folder.path / REPORT).exists():
            write_report([folder.path], folder.path / REPORT)
        pushed = cluster.on_main(lambda: push_result(job, folder.path))
    return {"output_dir": str(folder.path), **summary, **({"pushed": pushed} if pushed else {})}


def _train(job: Job, data: dict[str, Tokenised], folder: RunFolder, cluster: Cluster) -> dict[str, Any]:
    recipe, options = job.recipe, job.recipe.train
    rounds = {key: Rounds(rows, options.global_batch_size, options.seed) for key, rows in data.items()}
    tokens_changed = cluster.on_main(lambda: folder.require_same_tokens(data["train"].fingerprint))
    template_date = job.template_defaults[DATE_KEY] if job.encoder.chat.template.reads_date else None
    if template_date:
        logger.info("The chat template writes the date: data.chat_template_kwargs.%s=%s", DATE_KEY, template_date)
    evaluator = None
    if held_out := data.get("eval"):
        cluster.on_main(lambda: warn_of_overlap(data["train"], data["eval"]))
        own = job.metrics(any(group.pairs for group in held_out))
        others = partial(job.held_out.measure, folder.path) if job.held_out else None
        evaluator = Evaluator(rounds["eval"], own, options.seed, others)
    new_tokens = job.new_tokens(data["train"].vocabulary())
    logger.info("Training %s.", job.trained_weights(new_tokens))

    dtype = compute_dtype(recipe.model, cluster.device)
    with cluster.accelerator(recipe, dtype, folder.path) as accelerator:
        cluster.on_main(lambda: check_push(job, claim=True))
        cluster.on_each(folder.require_shared)
        run = assemble(job, data["train"], new_tokens, accelerator, cluster)
        cluster.on_main(lambda: folder.begin(data["train"].fingerprint, tokens_changed))
        tracker, plain = Tracker(folder.path, accelerator), recipe.model_dump(mode="json")
        cluster.on_main(lambda: tracker.start(options.report_to, plain))
        checkpoints = Checkpoints(folder.checkpoints, run.players, cluster, options.save_total_limit)
        loop = Loop(job.method, run, options, rounds["train"], evaluator, checkpoints, tracker, cluster)
        loop.train()
        if job.design:
            write_sample(run, job.design, next(iter(held_out or data["train"])), folder.path)

        facts = {"examples": len(data["train"]), "steps": loop.progress.step, "eval": loop.figures}
        facts["scores_text"] = job.method.trains_classifier
        rival = job.adversary and _export_rival(job.adversary, run, plain, facts, folder.path / DISCRIMINATOR, cluster)
        _export_model(job, run, plain, facts, folder.output, cluster)
        backend = backend_name(accelerator)

    optional = {
        DISCRIMINATOR: rival,
        "scores_text": job.method.trains_classifier,
        "stop_reason": loop.progress.stop_reason,
        "tokens_changed": tokens_changed,
        "template_date": template_date and str(template_date),
        "first_rows": data["train"].tally.examples,
        "eval_examples": held_out and len(held_out),
        "eval_dropped": held_out and dict(held_out.tally.left_out + held_out.tally.dropped),
        "eval_notes": job.held_out and job.held_out.notes,
        "eval_on_start": loop.progress.eval_on_start,
    }
    summary = {
        "method": recipe.method.name.rpartition(":")[2],
        "world_size": cluster.size,
        "backend": backend,
        "device": torch.cuda.get_device_name() if cluster.device.type == "cuda" else "cpu",
        "dtype": str(dtype).removeprefix("torch."),
        "packed": run.policy.network.packed,
        "micro_batch_tokens": run.policy.budget,
        "steps": loop.progress.step,
        "examples": len(data["train"]),
        "dropped": dict(data["train"].tally.left_out + data["train"].tally.dropped),
        "flagged": dict(data["train"].tally.notes),
        "train_seconds": round(loop.progress.train_seconds, 3),
        "peak_memory_mb": max(cluster.gather(peak_memory_mb(cluster.device))),
        **{key: value for key, value in optional.items() if value},
        "eval": loop.figures,
        "versions": {name: version(name) for name in LIBRARIES},
        "base_model": job.files.base,
        "model_revision": job.files.commit,
    }
    return cluster.on_main(lambda: folder.finish(summary))


def _export_again(job: Job, summary: dict[str, Any], folder: RunFolder, cluster: Cluster) -> None:
    """Write a finished run's missing or damaged exports from its last checkpoint. Nothing is trained or evaluated."""
    damaged = cluster.on_main(folder.damaged_exports)
    if not damaged:  # another job has just done it
        return
    damage = " and ".join(damaged.values())
    checkpoint_is_gone = UserError(
        f"{damage}, and the checkpoint of the last step is missing or damaged too. Restore either from a copy, or "
        f"delete {folder.path / 'summary.json'} and run this again to repeat the steps that no checkpoint holds."
    )
    if not cluster.on_main(checkpoint_path(folder.checkpoints, summary["steps"]).is_dir):
        raise checkpoint_is_gone
    logger.warning("%s. Exporting again from the last checkpoint.", damage)

    rows = cluster.main_first(partial(load_rows, job, "train"))
    dtype = compute_dtype(job.recipe.model, cluster.device)
    recipe = run_record(folder.path)["recipe"]
    with cluster.accelerator(job.recipe, dtype, folder.path) as accelerator:
        run = assemble(job, rows, job.new_tokens(rows.vocabulary()), accelerator, cluster)
        progress = Checkpoints(folder.checkpoints, run.players, cluster, keep=None).restore()
        if progress is None or progress["step"] != summary["steps"]:
            raise checkpoint_is_gone
        for output in damaged:
            cluster.on_main(partial(folder.set_aside, output))
            if job.adversary and output.name == DISCRIMINATOR:
                _export_rival(job.adversary, run, recipe, summary, output, cluster)
            else:
                _export_model(job, run, recipe, summary, output, cluster)
            cluster.on_main(partial(record_exports, folder.path, [output]))


def _export_model(
    job: Job, run: Run, recipe: dict[str, Any], facts: dict[str, Any], output: Path, cluster: Cluster
) -> None:
    """Write the trained adapter or model. `facts` are the entries of the summary that its card shows."""

    def add_files(folder: Path) -> None:
        if not (job.method.trains_classifier or job.method.trains_encoder):
            write_generation_config(folder, job.files, job.tokenizer)
        if job.retrieval:
            job.retrieval.write(folder)
        if job.design:
            write_design(job.design, folder)
        base = Base.of(job.files.base, job.files.commit)
        write_card(folder, model_card(recipe, facts, base, is_adapter=job.recipe.model.lora is not None))

    export(run.policy.backend, job.tokenizer, output, cluster, add_files)


def _export_rival(
    adversary: Adversary, run: Run, recipe: dict[str, Any], facts: dict[str, Any], output: Path, cluster: Cluster
) -> dict[str, Any]:
    """Returns the summary's entries that are other for it than for the generator."""
    files = adversary.files
    own: dict[str, Any] = {"base_model": files.base, "model_revision": files.commit, "eval": {}}

    def add_card(folder: Path) -> None:
        base, is_adapter = Base.of(files.base, files.commit), adversary.model.lora is not None
        write_card(folder, model_card(as_discriminator(recipe), facts | own, base, is_adapter))

    export(run.rivals[DISCRIMINATOR].backend, adversary.tokenizer, output, cluster, add_card)
    return own | {"card_fingerprint": cluster.on_main(lambda: file_fingerprint(output / "README.md"))}
