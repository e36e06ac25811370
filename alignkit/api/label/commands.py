"""The function `alignkit.label`. It imports torch only once its options are checked."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from alignkit.config.recipes import Overrides, PathLike, apply_overrides
from alignkit.config.schema import Label
from alignkit.core.connection import HUB
from alignkit.core.user_code import no_silent_exit


@HUB.falling_back_to_cache()
@no_silent_exit()
def label(
    models: PathLike | Sequence[PathLike] | Mapping[str, PathLike],
    prompts: Any,
    overrides: Overrides = (),
    *,
    out: PathLike,
    judge: Any = None,
) -> dict[str, Any]:
    """Sample completions from `models`, have them compared two at a time, and return the tally with Elo ratings.

    `judge` is a reward as in a recipe; without one, a person votes at the terminal. The votes go to the folder `out`,
    which a recipe can name as a source. Calling it again continues.
    """
    dataset = prompts if isinstance(prompts, Mapping) else {"path": prompts}
    arguments = {"models": models, "prompts": dataset, "judge": judge}
    options = Label.parse(apply_overrides(arguments, overrides))
    from alignkit.api.label.labelling import Labelling

    return Labelling(options, Path(out).expanduser()).run()
