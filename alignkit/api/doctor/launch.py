"""The checks that the processes of a launch make together. All ranks take the same branches in them."""

import json
import math
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from alignkit.api.doctor import training
from alignkit.api.doctor.random_model import device_sizes, model_folder, random_pairs
from alignkit.api.doctor.results import CheckResult
from alignkit.api.doctor.workspace import Workspace
from alignkit.api.train.commands import train
from alignkit.api.train.run_folder import SHARING_SECONDS
from alignkit.core.errors import UserError
from alignkit.core.files import locked, wait_for_files, write_text
from alignkit.distributed.context import DistributedContext

#: The float32 values of the all-reduce that is timed.
TIMED_VALUES = {"cuda": 1 << 26, "cpu": 1 << 20}
TIMED_REPEATS = 3
#: The most ranks whose failures are spelt out.
RANKS_NAMED = 4


def check_collectives(workspace: Workspace) -> CheckResult:
    """The ranks must find each other, and every collective that training uses must give the right values."""
    ranks = DistributedContext()
    if ranks.size == 1:
        return CheckResult("skipped", "The launch has one process.")
    wrong_by_rank = ranks.gather(_wrong_collectives(ranks))
    if wrong := sorted({name for names in wrong_by_rank for name in names}):
        return CheckResult("fail", f"These collectives gave wrong values: {', '.join(wrong)}.")

    values = torch.zeros(TIMED_VALUES[ranks.device.type], device=ranks.device)
    seconds = math.inf
    for _ in range(TIMED_REPEATS):
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()  # reading a value waits for the device
        seconds = min(seconds, time.perf_counter() - started)
    rate = values.nbytes / seconds
    reason = (
        f"{ranks.size} processes get the right values over {dist.get_backend()}. An all-reduce of "
        f"{values.nbytes >> 20} MiB runs at {rate / 1e9:.2f} GB/s."
    )
    details = {"world_size": ranks.size, "backend": str(dist.get_backend()), "all_reduce_bytes_per_second": rate}
    return CheckResult("pass", reason, details=details)


def check_ranks(workspace: Workspace) -> CheckResult:
    """No other rank may have failed a check of its own, or have other packages or another default precision."""
    ranks = DistributedContext()
    if ranks.size == 1:
        return CheckResult("skipped", "The launch has one process.")
    own_results = {result["name"]: CheckResult(**result) for result in workspace.noted("local_results")}
    results_by_rank = ranks.gather(own_results)
    main_results = results_by_rank[0]

    problems_by_rank = {rank: _differences(results, main_results) for rank, results in enumerate(results_by_rank)}
    failed_ranks = [rank for rank, problems in problems_by_rank.items() if problems]
    rates = [results["device"].details.get("matrix_flops") for results in results_by_rank]
    details = {"failed_ranks": failed_ranks, "matrix_flops": rates}
    if failed_ranks:
        reason = " ".join(f"Rank {rank}: {' '.join(problems_by_rank[rank])}" for rank in failed_ranks[:RANKS_NAMED])
        if len(failed_ranks) > RANKS_NAMED:
            reason += f" {len(failed_ranks) - RANKS_NAMED} more ranks differ from rank 0."
        return CheckResult("fail", reason, details=details)

    reason = f"All {ranks.size} ranks have the same packages, and pass the checks that rank 0 passes."
    measured = {rank: rate for rank, rate in enumerate(rates) if rate}
    if measured:
        slowest = min(measured, key=measured.__getitem__)
        share = measured[slowest] / max(measured.values())
        reason += f" The slowest, rank {slowest}, has {share:.0%} of the highest matrix rate."
    return CheckResult("pass", reason, details=details)


def check_shared_folder(workspace: Workspace) -> CheckResult:
    """Every rank must read what the main one writes, and the other way round, while the main one holds a lock."""
    ranks = DistributedContext()
    workspace.note("shared_name", ranks.on_main(lambda: workspace.noted("shared_name")))
    files = [workspace.shared / f"rank-{rank}" for rank in range(ranks.size)]

    def write_own_file() -> None:
        if not ranks.is_main and not wait_for_files(files[:1], SHARING_SECONDS):
            raise UserError(f"Rank {ranks.rank} does not see the file that rank 0 has written.")
        if not ranks.is_main:
            write_text(files[ranks.rank], str(ranks.rank))

    def write_first_file() -> None:
        with locked(workspace.shared):
            write_text(files[0], "0")

    def read_all_files() -> None:
        wait_for_files(files, SHARING_SECONDS)
        for rank, file in enumerate(files):
            if not file.exists() or file.read_text() != str(rank):
                raise UserError(f"Rank 0 does not see the file that rank {rank} has written.")

    try:
        ranks.on_main(write_first_file)
        ranks.on_each(write_own_file)
        ranks.on_main(read_all_files)
    except (UserError, OSError) as error:  # every rank gets it
        return CheckResult("fail", str(error))
    workspace.note("is_shared", True)
    free_gib = shutil.disk_usage(workspace.folder).free / 2**30
    return CheckResult("pass", f"All ranks can write to it, and see each other's files. {free_gib:,.0f} GiB are free.")


def check_dpo(workspace: Workspace) -> CheckResult:
    """A run under the launch's strategy, interrupted and resumed, must end with the weights of one process."""
    ranks = DistributedContext()
    if not workspace.noted("is_shared"):
        return CheckResult("skipped", "It needs a shared folder.")
    if not ranks.on_main((training.uninterrupted_run(workspace) / "summary.json").exists):
        return CheckResult("skipped", "It needs the run of one process, which the check `resume` did not finish.")
    run = workspace.shared / "dpo"
    steps = training.train_with_interruption(training.dpo_recipe(workspace, _shared_model(workspace, ranks), run))

    def compare() -> CheckResult:
        summary = json.loads((run / "summary.json").read_text())
        what = f"A resumed DPO run {_setting(summary)} and an uninterrupted one on one process"
        result = training.compare_with_uninterrupted(workspace, run, steps, what)
        return replace(result, details=result.details | {"backend": summary["backend"]})

    return ranks.on_main(compare)


def check_grpo(workspace: Workspace) -> CheckResult:
    """GRPO must sample and learn under the launch's strategy. Sharded weights are gathered for that."""
    ranks = DistributedContext()
    if not workspace.noted("is_shared"):
        return CheckResult("skipped", "It needs a shared folder.")
    pairs = random_pairs(device_sizes(), 2 * ranks.size, training.SHORT_LENGTH)
    recipe = {
        "method": {"name": "grpo", "num_generations": 4},
        "model": {"name": str(_shared_model(workspace, ranks))},
        "data": {"train": {"path": [{"prompt": pair["prompt"]} for pair in pairs]}},
        "decoder": {"max_new_tokens": 8},
        "reward": mean_token_id,
        "train": {"global_batch_size": ranks.size},
        "output_dir": str(workspace.shared / "grpo"),
    }
    gradient_norms: list[float] = []
    summary = train(recipe, callbacks=lambda step, metrics: gradient_norms.append(metrics["grad_norm"]))
    if not min(gradient_norms) > 0:
        return CheckResult("fail", f"GRPO {_setting(summary)} got no gradient from its samples.")
    return CheckResult("pass", f"GRPO {_setting(summary)} samples and learns.", details={"backend": summary["backend"]})


def mean_token_id(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs between any two random completions."""
    return [sum(ids) / max(len(ids), 1) for ids in completion_ids]


def _wrong_collectives(ranks: DistributedContext) -> list[str]:
    """Make each collective once, and return the names of those whose result on this rank is wrong."""
    indices = torch.arange(ranks.size, dtype=torch.float32, device=ranks.device)
    own = indices + ranks.rank
    expected_sum = ranks.size * indices + indices.sum()

    total = own.clone()
    dist.all_reduce(total)
    gathered = [torch.empty_like(own) for _ in range(ranks.size)]
    dist.all_gather(gathered, own)
    scattered = torch.empty(1, device=ranks.device)
    dist.reduce_scatter(scattered, list(own.clone().split(1)))
    broadcast = own.clone()
    dist.broadcast(broadcast, src=0)
    is_right = {
        "all-reduce": torch.equal(total, expected_sum),
        "all-gather": torch.equal(torch.stack(gathered), indices + indices[:, None]),
        "reduce-scatter": torch.equal(scattered[0], expected_sum[ranks.rank]),
        "broadcast": torch.equal(broadcast, indices),
        "gathering objects": ranks.gather(ranks.rank) == list(range(ranks.size)),
    }
    return [name for name in is_right if not is_right[name]]


def _differences(results: dict[str, CheckResult], main_results: dict[str, CheckResult]) -> list[str]:
    """What is wrong on one rank and not on the main one."""
    problems = []
    for name, result in results.items():
        if result.status == "fail" and main_results[name].status != "fail":
            problems.append(f"{name} failed. {result.reason}")

    packages = results["versions"].details.get("packages", {})
    main_packages = main_results["versions"].details.get("packages", packages)
    for package, version in packages.items():
        if version != main_packages.get(package):
            problems.append(f"{package} is {version or 'missing'}, and on rank 0 {main_packages.get(package)}.")

    dtype = results["device"].details.get("dtype")
    main_dtype = main_results["device"].details.get("dtype")
    if dtype and main_dtype and dtype != main_dtype:
        problems.append(f"model.dtype=auto is {dtype}, and on rank 0 {main_dtype}.")
    return problems


def _shared_model(workspace: Workspace, ranks: DistributedContext) -> Path:
    """The main rank's model, copied to the shared folder."""
    folder = workspace.shared / "model"

    def copy() -> list[Path]:
        if not folder.exists():
            shutil.copytree(model_folder(workspace), folder)
        return list(folder.iterdir())

    wait_for_files([folder / file.name for file in ranks.on_main(copy)], SHARING_SECONDS)
    return folder


def _setting(summary: dict[str, Any]) -> str:
    return f"under {summary['backend']} (processes: {summary['world_size']})"
