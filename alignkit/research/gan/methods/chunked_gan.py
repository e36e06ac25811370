import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.core.groups import Tokens
from alignkit.core.terms import Loss, Terms, answers, tokens
from alignkit.decoding.decoder import Decoder
from alignkit.decoding.sample import PENALTIES, TRUNCATIONS, require_defaults
from alignkit.engine.run import Run
from alignkit.models.classifier import Classifier
from alignkit.models.policy import Policy
from alignkit.research.gan.classification import prefix_logits
from alignkit.research.gan.context import GANContext
from alignkit.research.gan.decoders.chunked import Chunked
from alignkit.research.gan.methods.gan import ON_POLICY
from alignkit.research.gan.methods.relaxed import Relaxation, RelaxedGAN


class ChunkWriter(RelaxedGAN):
    """A GAN whose generator writes with the decoder `chunked`."""

    decoder_classes = (Chunked,)

    initial_temperature: PositiveFloat = 1.0
    """Of the Gumbel-softmax, in the first round."""
    sft_coef: NonNegativeFloat = 1.0
    """The weight of cross-entropy on the rows' own answers, chunk by chunk: a causal model has yet to learn that."""

    def check_decoder(self, decoder: Decoder) -> None:
        require_defaults(decoder, (*TRUNCATIONS, *PENALTIES), ON_POLICY)

    def logits(self, gan: GANContext, model: Policy, batch: Batch, temperature: float) -> Tensor:
        assert isinstance(gan.decoder, Chunked)
        inputs: list[Tokens] = []
        for group, answer, seed in zip(batch.groups, batch.answers, batch["seed"].tolist(), strict=True):
            own: list[Tokens] = []
            while len(own) < len(answer.tokens):
                own += gan.decoder.inputs_for(gan.context, gan.request(group, seed), answer.tokens[: len(own)])
            inputs += own[: len(answer.tokens)]
        states = model.last_states(inputs)
        return model.head(temperature).logits(states)

    def token_logp(self, gan: GANContext, model: Policy, batch: Batch) -> Tensor:
        return -F.cross_entropy(self.logits(gan, model, batch, 1.0), batch.targets, reduction="none")


class ChunkedGAN(ChunkWriter):
    """Several tokens a pass, judged with the text before them: an adaptation of CARGAN (Morrison et al., 2022)."""

    paper = "2110.10139"
    default_decoder = ComponentConfig.parse({"name": "chunked", "max_new_tokens": 64})

    @property
    def scores_prefixes(self) -> bool:
        return True

    def prepared(self, duels: Batch, run: Run, gan: GANContext) -> Batch:
        assert isinstance(gan.decoder, Chunked)
        written, size = super().prepared(duels, run, gan), gan.decoder.chunk_size
        ends = [t == n or t % (size or n) == 0 for n in written.lengths.tolist() for t in range(1, n + 1)]
        return written.attach(tokens, ends_chunk=torch.tensor(ends))

    def generator_terms(self, discriminator: Classifier, relaxation: Relaxation, run: Run) -> Terms:
        logits = prefix_logits(discriminator, relaxation.batch, relaxation.embeddings(discriminator))  # [tokens]
        return {"generator_loss": Loss(-F.logsigmoid(logits) * relaxation.batch["ends_chunk"], tokens, over=answers)}
