import torch
import torch.nn.functional as F
from pydantic import Field

from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.decoding.decoder import Decoder
from alignkit.decoding.sample import PENALTIES, Sample, require_defaults
from alignkit.engine.learner import Update
from alignkit.engine.run import Run
from alignkit.research.gan.classification import text_logits
from alignkit.research.gan.context import GANContext, generated, human
from alignkit.research.gan.decoders.coop_mcts import CoopMCTS
from alignkit.research.gan.decoders.das_local import DASLocal
from alignkit.research.gan.methods.selfgan import CooperativeGAN
from alignkit.research.gan.weighted import mixed, mixture_logp, reinforce, sampling_logp


class GCN(CooperativeGAN):
    """Generative Cooperative Networks (Lamprier et al., 2022): move p towards p times D, by importance sampling."""

    paper = "2201.12320"
    default_decoder = ComponentConfig.parse({"name": "sample", "top_p": 0.95, "max_new_tokens": 64})
    decoder_classes = (Sample, CoopMCTS, DASLocal)

    epsilon: float = Field(0.1, gt=0, le=1)
    """The share of plain samples among the proposals. The others are the decoder's."""

    def check_decoder(self, decoder: Decoder) -> None:
        super().check_decoder(decoder)
        if isinstance(decoder, Sample):
            require_defaults(decoder, PENALTIES, "`gcn` must know how likely each answer was")

    def duels(self, batch: Batch, seed: int, gan: GANContext) -> Batch:
        """The discriminator sees plain samples, whatever the decoder."""
        return gan.duels(batch, seed, Sample(**gan.decoder.model_dump(include={"max_new_tokens", "stop_strings"})))

    def generator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        found = generated(gan.duels(human(duels), run.seed("proposals")))
        written = mixed(found, generated(duels), self.epsilon, run.seed("mixture"))
        if isinstance(gan.decoder, Sample):
            logp, logq = sampling_logp(run.policy, written, Sample(), gan.decoder)
        else:  # a search has one result
            (logp,) = sampling_logp(run.policy, written, Sample())
            logq = torch.tensor([float(a == b) for a, b in zip(written.answers, found.answers, strict=True)]).log()
        log_d = F.logsigmoid(text_logits(gan.discriminator, gan.as_text(written)))
        weights = (logp + log_d - mixture_logp(logq, logp, self.epsilon)).softmax(0)  # [answers]
        run.log({"reward": log_d.exp().mean(), "effective_samples": 1 / weights.square().sum()})
        return reinforce(run.policy, written, (weights * len(written)).repeat_interleave(written.lengths))
