"""alignkit against its peer, in turn and in fresh processes: the same model, rows, LoRA and batch, with cold caches.

Times cover the reference pass and training, and alignkit's final checkpoint; not loading or tokenising.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median

from measure import Result, hardware, in_fresh_process

OURS, PEER = (str(Path(__file__).with_name(f"speed_{side}.py")) for side in ("ours", "peer"))
#: The last release of TRL that has PPO.
OLD_TRL = "trl==1.12.0"


@dataclass(frozen=True)
class Case:
    method: str
    #: Under --folder, unless --data names another file.
    data: str
    rows: int
    batch: int
    #: Tokens of prompt plus answer.
    max_length: int
    #: The peer's fastest rows a pass.
    micro_batch: int
    #: Rows are chosen among those with a prompt this long.
    least_prompt: int = 1
    #: Whether all pairs of a prompt are taken, and not one.
    rankings: bool = False
    new_tokens: int = 0
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


CASES = {
    "dpo": Case("dpo", "oasst1/pairs_train.jsonl", 16, 8, 384, 1),
    "dpo_long_prompts": Case("dpo", "openai_dpo/validation.jsonl", 4, 2, 512, 1, least_prompt=192),
    "dpo_rankings": Case("dpo", "qa_feedback/pairs_train.jsonl", 12, 6, 256, 1, rankings=True),
    "reward_model": Case("reward_model", "qa_feedback/pairs_train.jsonl", 24, 12, 256, 1, rankings=True),
    "sft": Case("sft", "oasst1/pairs_train.jsonl", 16, 16, 512, 1),
    "ppo": Case("ppo", "oasst1/pairs_train.jsonl", 8, 8, 160, 4, new_tokens=32),
    "grpo": Case("grpo", "openai_dpo/validation.jsonl", 2, 2, 192, 4, least_prompt=112, new_tokens=32),
    "sampling": Case("sampling", "openai_dpo/validation.jsonl", 32, 32, 448, 16, new_tokens=96),
}


def compare(name: str, case: Case, options: argparse.Namespace, rate: float) -> str:
    """The case's rows of the table."""
    with tempfile.TemporaryDirectory() as folder:
        settings, path = asdict(case) | {"shared": folder}, None
        work = in_fresh_process(OURS, "prepare", settings)
        if case.method == "ppo":
            path = f"{folder}/old_trl"
            subprocess.run(
                [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", path, OLD_TRL], check=True
            )

        def run(script: str, **changes: object) -> Result:
            result = in_fresh_process(script, "run", settings | changes, path if script == PEER else None)
            print(name, Path(script).stem, changes, {k: v for k, v in result.items() if k != "texts"}, file=sys.stderr)
            return result

        # TRL's critic is a model of its own, and alignkit's default is a head on the policy.
        rows = {f"`{name}`": {}} | ({f"`{name}`, separate critic": {"own_critic": True}} if path else {})
        turns = [[*(run(OURS, **changes) for changes in rows.values()), run(PEER)] for _ in range(options.repeats)]
        usual = run(PEER, defaults=True) if options.defaults else None
    *ours, peer = zip(*turns, strict=True)
    return "\n".join(row(label, own, peer, usual, work["flops"] / rate) for label, own in zip(rows, ours, strict=True))


def row(label: str, ours: Sequence[Result], peer: Sequence[Result], usual: Result | None, least: float) -> str:
    """`least` is the seconds that the necessary arithmetic would take."""
    seconds, peak = ([median(r[key] for r in side) for side in (ours, peer)] for key in ("seconds", "peak_mb"))
    ratios = [theirs["seconds"] / own["seconds"] for own, theirs in zip(ours, peer, strict=True)]
    cells = [
        label,
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{peak[0] / peak[1]:.2f}",
        f"{least / seconds[0]:.0%}" if least else "",
        *(f"{s:.1f} s, {mb:.0f} MB" for s, mb in zip(seconds, peak, strict=True)),
        f"{usual['seconds']:.1f} s, {usual['peak_mb']:.0f} MB" if usual else "",
        agreement(ours[0], peer[0]),
    ]
    return f"| {' | '.join(cells)} |"


def agreement(ours: Result, peer: Result) -> str:
    if "texts" in ours:
        return f"{sum(map(str.__eq__, ours['texts'], peer['texts']))} of {len(ours['texts'])} texts"
    if "losses" not in peer:
        return "other samples"
    difference = max(abs(a - b) for a, b in zip(ours["losses"], peer["losses"], strict=True))
    return f"loss within {difference:.0e}" + (": NOT THE SAME WORK" if difference > 0.02 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--folder", type=Path, default=Path("data"), help="holds each case's file")
    parser.add_argument("--data", type=Path, help="a file of pairs, for all cases")
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--defaults", action=argparse.BooleanOptionalAction, default=True, help="the peer's, once")
    parser.add_argument("--set", type=json.loads, default={}, help='fields of `Case`, as in {"micro_batch": 8}')
    options = parser.parse_args()
    rate = in_fresh_process(OURS, "matrix_rate", {})["rate"]
    print(f"{hardware()}: matrix products reach {rate / 1e9:.0f} GFLOP/s.\n")
    print(
        "| | Speed | Memory | Share of peak FLOP/s | alignkit | Baseline | Baseline's defaults | Agreement |\n"
        + "|---" * 8
        + "|"
    )
    for name in options.cases:
        case = replace(CASES[name], **options.set)
        case = replace(case, data=str(options.data or options.folder / case.data), model=options.model or case.model)
        print(compare(name, case, options, rate), flush=True)


if __name__ == "__main__":
    main()
