from dataclasses import replace

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Answer
from alignkit.decoding.decoder import Context, Request
from alignkit.models.classifier import Classifier
from alignkit.research.diffusion.decoder import Diffusion, Sampling
from alignkit.rewards.classifiers import ClassifierScorer
from alignkit.rewards.combined import Rewards


class GuidedDiffusion(Diffusion):
    """Steer Gaussian or simplex denoising by the gradient of the `reward`: causal classifiers on its vocabulary."""

    guided = True

    guidance_scale: PositiveFloat = 1.0
    """For Gaussian noise, Adagrad's rate over the noise that a step adds; for simplex noise, the size of the change
    in the logits, over their scale."""

    def check_reward(self, reward: Rewards, context: Context) -> None:
        if "guidance_scale" not in self._design.process.sampling_options:
            raise UserError(f"decoder.name: the sampler of `{self._design.name}` takes no gradient. Use `diffusion`.")
        for name, scorer in reward.scorers.items():
            if not isinstance(scorer, ClassifierScorer) or scorer.files.is_encoder:
                raise UserError(f"reward: {name} must read soft tokens. Name a causal `discriminator` or reward model.")
            if scorer.renderer.tokenizer.get_vocab() != context.tokenizer.get_vocab():
                raise UserError(
                    f"reward: {name} has another vocabulary than the model. Train it on the same tokenizer."
                )

    def preference(self, sampling: Sampling, probabilities: Tensor) -> Tensor:
        """The sum of log D over the answers, each read up to its likeliest end. [tokens, vocabulary] -> []"""
        batch, context, reward = sampling.batch, sampling.context, sampling.context.reward
        assert reward is not None
        guesses = (tuple(own.tolist()) for own in probabilities.argmax(1).split(batch.lengths.tolist()))
        answers = [self.cut(context, Request((0,), 0), guess) for guess in guesses]
        read = batch.positions < batch.spread(batch.lengths.new_tensor(list(map(len, answers))))
        before = batch["written"].tolist() if "written" in batch.fields else [0] * len(batch)

        def logits(model: Classifier, scorer: ClassifierScorer) -> Tensor:
            groups = [
                replace(g, prompt=scorer.prompt(dict(g.row)) + g.prompt[len(g.prompt) - n :], answers=(Answer(own),))
                for g, n, own in zip(batch.groups, before, answers, strict=True)
            ]
            soft = model.embed_soft(probabilities[read])
            return scorer.value(model.head(model.features(Batch(groups, {}, batch.device), soft)))

        total = torch.zeros(len(batch), device=batch.device)
        for name, scorer in reward.scorers.items():
            assert isinstance(scorer, ClassifierScorer)
            value, options = scorer.runner.network(logits, scorer), reward.options[name]
            total = total + options.weight * (value.logit(eps=1e-6) if options.probability else value)
        return F.logsigmoid(total).sum()
