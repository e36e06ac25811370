"""The metrics that a GAN logs about its completions, and the warnings of mode collapse and saturation."""

import logging
from itertools import pairwise
from statistics import fmean

from alignkit.core.batch import Batch
from alignkit.engine.run import Run
from alignkit.evaluation.repetition import seq_rep
from alignkit.research.gan.context import GANContext, fakes_of

logger = logging.getLogger(__name__)

#: The number of steps that are averaged, to tell a fault from noise.
WINDOW = 10
#: The accuracy at which a discriminator counts as saturated.
SATURATED_ACCURACY = 0.99


def log_completions(pairs: Batch, run: Run, gan: GANContext) -> None:
    """Log the length, stop rate, repetition and diversity of the step's fake completions, and one as a sample."""
    fakes = fakes_of(pairs)
    sequences = []
    bigrams: list[tuple[int | None, int | None]] = []
    finished = []
    for group in fakes.groups:
        tokens = group.answers[0].tokens
        sequences.append(tokens)
        bigrams += pairwise((None, *tokens))  # with a start marker, so that a single token has a bigram too
        finished.append(gan.decoder.finished(gan.decoding_context, gan.request(group), tokens))
    run.log(
        {
            "completions/mean_length": fmean(map(len, sequences)),
            "completions/stop_rate": fmean(finished),
            "completions/repetition": fmean(map(seq_rep, sequences)),
            "completions/diversity": len(set(bigrams)) / len(bigrams),
        }
    )
    sample = gan.reward_input(fakes.groups[0], fakes.answers[0])
    run.step.samples.append({"prompt": sample.row["prompt"], "completion": sample.text})


def watch(run: Run, accuracy: float) -> None:
    """Record the step's diversity and the discriminator's `accuracy`, and warn once of collapse or saturation."""
    history = run.state.setdefault("health", {"start": [], "diversity": [], "accuracy": [], "warned": []})
    diversity = run.step.metrics["completions/diversity"]
    history["start"] = [*history["start"], diversity][: WINDOW // 2]
    history["diversity"] = [*history["diversity"], diversity][-WINDOW:]
    history["accuracy"] = [*history["accuracy"], accuracy][-WINDOW:]
    if len(history["accuracy"]) < WINDOW:
        return

    initial_diversity = fmean(history["start"])
    recent_diversity = fmean(history["diversity"])
    if recent_diversity < initial_diversity / 2 and "collapse" not in history["warned"]:
        history["warned"].append("collapse")
        logger.warning(
            f"The completions' diversity fell from {initial_diversity:.2f} to {recent_diversity:.2f}: the generator "
            "is collapsing. Lower train.learning_rate, or raise method.sft_coef or method.discriminator_steps."
        )

    recent_accuracy = fmean(history["accuracy"])
    if recent_accuracy >= SATURATED_ACCURACY and "saturation" not in history["warned"]:
        history["warned"].append("saturation")
        logger.warning(
            f"The discriminator was right on {recent_accuracy:.0%} of the completions of the last {WINDOW} steps, "
            "which leaves the generator little to learn from. Warm the generator up for longer, or lower "
            "method.discriminator_learning_rate."
        )
