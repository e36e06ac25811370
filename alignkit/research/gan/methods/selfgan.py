from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.decoding.best_of_n import BestOfN
from alignkit.decoding.decoder import Decoder
from alignkit.engine.learner import Update
from alignkit.engine.run import Run
from alignkit.models.policy import Policy
from alignkit.research.gan.context import GANContext, generated
from alignkit.research.gan.decoders.coop_mcts import CoopMCTS
from alignkit.research.gan.decoders.cooperative_beam import CooperativeBeam
from alignkit.research.gan.decoders.das_global import DASGlobal
from alignkit.research.gan.decoders.das_local import DASLocal
from alignkit.research.gan.methods.gan import GAN


class CooperativeGAN(GAN):
    """Its decoder may consult the discriminator."""

    prefixes: bool = True
    """Train the discriminator on every prefix, as all guided decoders but `das_global` and `best_of_n` need."""

    @property
    def scores_prefixes(self) -> bool:
        return self.prefixes

    def check_decoder(self, decoder: Decoder) -> None:
        if decoder.asks_prefixes and not self.prefixes:
            raise UserError(
                "method.prefixes: the decoder scores unfinished answers, which the discriminator would never see. "
                "Set it to true, or use another decoder."
            )
        if len(getattr(decoder, "weights", None) or [1]) != 1:
            raise UserError("decoder.weights: there is one discriminator. Give one weight.")
        if decoder.inputs:
            raise UserError("decoder.fit_on: the discriminator changes in every round. Set decoder.weights instead.")


class SelfGAN(CooperativeGAN):
    """SelfGAN (Scialom et al., 2021): the generator imitates what it finds with the discriminator's help."""

    paper = "2106.06363"
    default_decoder = ComponentConfig.parse({"name": "coop_mcts", "max_new_tokens": 64})
    decoder_classes = (CoopMCTS, DASLocal, DASGlobal, CooperativeBeam, BestOfN)

    def generator_update(self, duels: Batch, run: Run, gan: GANContext) -> Update:
        return Update(run.policy, generated(duels), self.objective)

    def objective(self, model: Policy, batch: Batch) -> Terms:
        return {"generator_loss": Loss(-model.score(batch).token_logp, tokens)}
