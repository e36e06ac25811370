"""The message about a hung job: where each rank stands, and what to look at."""

import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
#: The most hosts that are named for one group of ranks.
HOSTS_NAMED = 4


def main_thread_position() -> str:
    """Name the call that the main thread is in, and the innermost line of alignkit's that is not mere communication."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    calls = [
        (Path(caller.f_code.co_filename), caller.f_code.co_name, line) for caller, line in traceback.walk_stack(frame)
    ]
    named = [calls[0]]
    for call in calls:
        path, _, _ = call
        if path.is_relative_to(_PACKAGE) and path.parent != _PACKAGE / "distributed":
            named.append(call)
            break
    descriptions = [f"{function} ({path.parent.name}/{path.name}, line {line})" for path, function, line in named]
    return "in " + ", called from ".join(dict.fromkeys(descriptions))


def describe_hang(timeout: float, positions: Mapping[int, str], hosts: Sequence[str]) -> str:
    """Group the ranks by their `positions`, the smallest group first. `hosts` has the host name of every rank."""
    heading = f"The job hangs: no rank has made progress for {timeout:g} seconds (train.ddp_timeout)."
    if not positions:
        return (
            f"{heading} The launch's store, which is usually on {hosts[0]}, does not answer. Look at that node and "
            "at the network."
        )

    silent_ranks = []
    ranks_by_position = defaultdict(list)
    for rank in range(len(hosts)):
        if rank in positions:
            ranks_by_position[positions[rank]].append(rank)
        else:
            silent_ranks.append(rank)

    lines = [heading]
    if silent_ranks:
        lines.append(f"  {_name_ranks(silent_ranks, hosts)}: no answer")
    for position, ranks in sorted(ranks_by_position.items(), key=lambda group: len(group[1])):
        lines.append(f"  {_name_ranks(ranks, hosts)}: {position}")

    if silent_ranks:
        lines.append("A rank that does not answer is frozen or cut off. Look at its node and its log.")
    elif len(ranks_by_position) > 1:
        lines.append(
            "Look at the ranks that stand apart from the rest. If one was only slow there, raise train.ddp_timeout."
        )
    else:
        lines.append("All ranks wait at the same line. Look at the GPUs and the network, and run with NCCL_DEBUG=INFO.")
    return "\n".join(lines)


def _name_ranks(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    """Write ascending ranks with their hosts, as in `ranks 0-2, 5 on node1`."""
    ranges = []
    for _, numbered in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        consecutive = [rank for _, rank in numbered]
        ranges.append(str(consecutive[0]) if len(consecutive) == 1 else f"{consecutive[0]}-{consecutive[-1]}")
    own_hosts = list(dict.fromkeys(hosts[rank] for rank in ranks))
    where = ", ".join(own_hosts) if len(own_hosts) <= HOSTS_NAMED else f"{len(own_hosts)} nodes"
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {', '.join(ranges)} on {where}"
