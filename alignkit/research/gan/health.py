"""What a GAN logs of its answers, and the warnings when training goes wrong."""

import logging
from itertools import pairwise
from statistics import fmean

from alignkit.core.batch import Batch
from alignkit.engine.run import Run
from alignkit.evaluation.repetition import seq_rep
from alignkit.research.gan.context import GANContext, generated

logger = logging.getLogger(__name__)

#: Rounds that are averaged, to tell a fault from noise.
WINDOW = 10
SATURATED = 0.99


def log_answers(duels: Batch, run: Run, gan: GANContext) -> None:
    written = generated(duels)
    texts = [answer.tokens for answer in written.answers]
    bigrams = [bigram for text in texts for bigram in pairwise((None, *text))]
    ended = (gan.decoder.finished(gan.context, gan.request(g), g.answers[0].tokens) for g in written.groups)
    run.log(
        {
            "completions/mean_length": fmean(map(len, texts)),
            "completions/stop_rate": fmean(ended),
            "completions/repetition": fmean(map(seq_rep, texts)),
            "completions/diversity": len(set(bigrams)) / len(bigrams),
        }
    )
    sample = gan.sample(written.groups[0], written.answers[0])
    run.step.samples.append({"prompt": sample.row["prompt"], "completion": sample.text})


def watch(run: Run, accuracy: float) -> None:
    """Each fault is reported once."""
    seen = run.state.setdefault("health", {"start": [], "diversity": [], "accuracy": [], "warned": []})
    diversity = run.step.metrics["completions/diversity"]
    seen["start"] = [*seen["start"], diversity][: WINDOW // 2]
    seen["diversity"], seen["accuracy"] = (
        [*seen["diversity"], diversity][-WINDOW:],
        [*seen["accuracy"], accuracy][-WINDOW:],
    )
    start, diversity, accuracy = (fmean(seen[name]) for name in ("start", "diversity", "accuracy"))
    faults = {
        "collapse": diversity < start / 2
        and f"The answers' diversity fell from {start:.2f} to {diversity:.2f}: the generator is collapsing. "
        "Lower train.learning_rate, or raise method.sft_coef or method.discriminator_steps.",
        "saturation": accuracy >= SATURATED
        and f"The discriminator was right on {accuracy:.0%} of the last {WINDOW} rounds' answers, which leaves the "
        "generator little to learn from. Warm it up for longer, or lower method.discriminator_learning_rate.",
    }
    for name, message in faults.items():
        if message and len(seen["accuracy"]) == WINDOW and name not in seen["warned"]:
            seen["warned"].append(name)
            logger.warning(message)
