"""TRL's reward models and `reward_funcs`, with their weights, as a recipe's `reward`. No user's code is run."""

from importlib.machinery import PathFinder
from pathlib import Path

from alignkit.config.importers.translation import Translation

#: The functions that TRL's scripts know by name, and that `trl.rewards` holds ready to call.
BUILT_IN = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def read_rewards(translation: Translation) -> None:
    """Translate a config's reward model, reward functions and their weights into a recipe's `reward`."""
    # As in TRL, the reward model comes first among the weights.
    sources: list[str | None] = []
    for key in ("reward_model_name_or_path", "reward_model_path"):
        if model := translation.take(key):
            sources.append(model)

    names = translation.take("reward_funcs", [])
    if isinstance(names, str):
        names = [names]
    for index, name in enumerate(names):
        source = _source_of(name, translation.path.parent)
        sources.append(source)
        if source is None:
            advice = "it names no function that can be imported. Add it to `reward` as file.py:function"
            translation.differences[f"reward_funcs.{index}"] = advice
    if not sources:
        return

    weights = translation.take("reward_weights", [1] * len(sources))
    if len(weights) != len(sources):
        raise ValueError("reward_weights needs one number for each reward")
    rewards: list[object] = []
    for source, weight in zip(sources, weights, strict=True):
        if source is not None:
            rewards.append(source if weight == 1 else {"source": source, "weight": weight})
    if rewards:
        translation.set("reward", rewards, "reward_funcs")


def _source_of(name: str, config_folder: Path) -> str | None:
    if name in BUILT_IN:
        return f"trl.rewards:{name}"
    if "/" in name:  # axolotl takes reward models here too
        return name
    module, _, function = name.rpartition(".")
    if not module:
        return None
    # TRL puts the working folder on Python's path. A recipe names such a module by its file.
    for folder in (Path(), config_folder):
        for file in (f"{module.replace('.', '/')}.py", f"{module.replace('.', '/')}/__init__.py"):
            if (folder / file).is_file():
                return f"{folder / file}:{function}"
    is_installed = PathFinder.find_spec(module.partition(".")[0]) is not None
    if is_installed:
        return f"{module}:{function}"
    return f"{module.replace('.', '/')}.py:{function}"
