import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from alignkit.config.schema import Named
from alignkit.core.batch import Batch
from alignkit.core.groups import Tokens
from alignkit.core.terms import Loss, Terms, answers, tokens
from alignkit.decoding.chunked import Chunked
from alignkit.decoding.decoder import Decoder
from alignkit.decoding.sample import PENALTIES, TRUNCATIONS, require_defaults
from alignkit.engine.arena import Arena
from alignkit.engine.run import Run
from alignkit.methods.adversarial.gan import ON_POLICY
from alignkit.methods.adversarial.relaxed import Relaxation, RelaxedGAN
from alignkit.methods.adversarial.verdicts import prefix_logits
from alignkit.models.classifier import Classifier
from alignkit.models.policy import Policy


class ChunkWriter(RelaxedGAN):
    """A GAN whose generator writes with the decoder `chunked`."""

    decoders = ("chunked",)

    initial_temperature: PositiveFloat = 1.0
    """Of the Gumbel-softmax, in the first round."""
    sft_coef: NonNegativeFloat = 1.0
    """The weight of cross-entropy on the rows' own answers, chunk by chunk: a causal model has yet to learn that."""

    def check(self, decoder: Decoder) -> None:
        require_defaults(decoder, (*TRUNCATIONS, *PENALTIES), ON_POLICY)

    def logits(self, arena: Arena, model: Policy, batch: Batch, temperature: float) -> Tensor:
        assert isinstance(arena.decoder, Chunked)
        inputs: list[Tokens] = []
        for group, answer, seed in zip(batch.groups, batch.answers, batch["seed"].tolist(), strict=True):
            own: list[Tokens] = []
            while len(own) < len(answer.tokens):
                own += arena.decoder.inputs_for(arena.context, arena.request(group, seed), answer.tokens[: len(own)])
            inputs += own[: len(answer.tokens)]
        states = model.last_states(inputs)
        return model.head(temperature).logits(states)

    def token_logp(self, arena: Arena, model: Policy, batch: Batch) -> Tensor:
        return -F.cross_entropy(self.logits(arena, model, batch, 1.0), batch.targets, reduction="none")


class ChunkedGAN(ChunkWriter):
    """Several tokens a pass, judged with the text before them: an adaptation of CARGAN (Morrison et al., 2022)."""

    paper = "2110.10139"
    default_decoder = Named.parse({"name": "chunked", "max_new_tokens": 64})

    @property
    def scores_prefixes(self) -> bool:
        return True

    def prepared(self, duels: Batch, run: Run, arena: Arena) -> Batch:
        assert isinstance(arena.decoder, Chunked)
        written, size = super().prepared(duels, run, arena), arena.decoder.chunk_size
        ends = [t == n or t % (size or n) == 0 for n in written.lengths.tolist() for t in range(1, n + 1)]
        return written.attach(tokens, ends_chunk=torch.tensor(ends))

    def generator_terms(self, discriminator: Classifier, relaxation: Relaxation, run: Run) -> Terms:
        logits = prefix_logits(discriminator, relaxation.batch, relaxation.embeddings(discriminator))  # [tokens]
        return {"generator_loss": Loss(-F.logsigmoid(logits) * relaxation.batch["ends_chunk"], tokens, over=answers)}
