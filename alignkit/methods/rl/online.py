"""What the methods on rollouts share: their rows, the KL from the starting model, and their evaluation."""

from functools import partial

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.core.terms import Term, Terms, answers, tokens
from alignkit.data.formats.parsing import PROMPT_FORMATS
from alignkit.data.selection import RowNeeds
from alignkit.decoding.decoder import Decoder
from alignkit.decoding.sample import require_on_policy
from alignkit.engine.component import Component, Setup
from alignkit.engine.method import Method
from alignkit.engine.run import Run
from alignkit.methods.rl.rewards import RewardsComponent
from alignkit.models.policy import token_logp


class OnlineMethod(Method):
    online = True
    default_decoder = ComponentConfig(name="sample")
    metrics = ("reward", "kl")

    missing_eos_penalty: NonNegativeFloat = 0.0
    """Subtracted from the reward of an answer that reaches its length limit."""
    max_kl: PositiveFloat | None = None
    """End the run, and keep its result, once a round's answers are this many nats from the starting model."""

    @property
    def rows(self) -> RowNeeds:
        return RowNeeds(shapes=PROMPT_FORMATS, answers="none", keep_row=True)

    @property
    def needs_reference(self) -> bool:
        return True

    def create_components(self, setup: Setup) -> list[Component]:
        return [*super().create_components(setup), RewardsComponent(setup)]

    def check_decoder(self, decoder: Decoder) -> None:
        require_on_policy(
            decoder, "the method needs answers drawn from the policy's own distribution, or its ratios and KL are wrong"
        )

    def evaluate(self, batch: Batch, run: Run) -> tuple[Batch, Terms]:
        batch = run.sample(batch)
        kl = batch.sum(self.current_logp(batch, run) - run.reference.token_logp(batch, run.temperature))
        values = {name: batch[name] for name in batch.fields if name.startswith("reward")} | {
            "kl": kl,
            "completions/mean_length": batch.lengths,
            "completions/stop_rate": batch["finished"],
            "completions/repetition": batch["repetition"],
        }
        return batch, {name: Term(value, answers) for name, value in values.items()}

    def scores(self, batch: Batch) -> Tensor:
        """[answers]"""
        return batch["reward"] - self.missing_eos_penalty * (1 - batch["finished"])

    def current_logp(self, batch: Batch, run: Run) -> Tensor:
        """[tokens]"""
        return run.policy.measure(batch, partial(token_logp, run.temperature))["logp"].values

    def with_reference(self, batch: Batch, run: Run, logp: Tensor) -> Batch:
        """Attach `old_logp` and `reference_logp`, log the KL between them, and stop the run if it is past its limit."""
        reference = run.reference.token_logp(batch, run.temperature)
        kl = float(batch.sum(logp - reference).mean())
        run.log({"objective/kl": kl})
        if self.max_kl is not None and kl > self.max_kl:
            run.stop(f"the KL from the starting model is {kl:.3g}, past method.max_kl.")
        return batch.attach(tokens, old_logp=logp, reference_logp=reference)
