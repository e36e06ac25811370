"""The sample that a diffusion run's report shows, denoising step by denoising step."""

from itertools import groupby
from pathlib import Path

from alignkit.core.files import json_line, write_text
from alignkit.core.groups import Group, Tokens
from alignkit.decoding.completions import Request
from alignkit.decoding.context import DecodingContext
from alignkit.decoding.sampler import LocalSampler
from alignkit.engine.component import Component
from alignkit.engine.run import Run
from alignkit.research.diffusion.decoder import DenoisedCompletion, Diffusion
from alignkit.research.diffusion.denoiser import MASK, Denoiser
from alignkit.research.diffusion.kind import DiffusionModel

SAMPLE_FILE = "denoising.jsonl"
#: The most forward passes that the sample may cost for each block.
SAMPLE_STEPS = 32
#: How the report shows a masked token and an end token.
MASK_SIGN = "▒"
END_SIGN = "·"


class DenoisingSample(Component):
    """After training, denoises one completion and writes its drafts into the run's folder."""

    name = "denoising_sample"

    def finish(self, run: Run, example: Group, folder: Path) -> None:
        denoiser = run.policy.network
        assert isinstance(denoiser, Denoiser)
        config = denoiser.diffusion_config
        num_steps = min(config.process.sampling_steps, SAMPLE_STEPS)
        decoder = Diffusion(num_steps=num_steps).for_kind(DiffusionModel(config), None)
        (completion,) = LocalSampler(run.policy, decoder, run.context)([Request(example.prompt, seed=0)])
        assert isinstance(completion, DenoisedCompletion)
        row = {
            "prompt": run.context.tokenizer.decode(list(example.prompt), skip_special_tokens=True),
            "drafts": [_draft_text(draft, run.context) for draft in completion.drafts],
        }
        run.policy.ranks.on_main(lambda: write_text(folder / SAMPLE_FILE, json_line(row)))


def _draft_text(draft: Tokens, context: DecodingContext) -> str:
    signs = {MASK: MASK_SIGN} | dict.fromkeys(context.stop_tokens, END_SIGN)
    pieces = []
    for are_signs, tokens in groupby(draft, key=lambda token: token in signs):
        if are_signs:
            pieces += [signs[token] for token in tokens]
        else:
            pieces.append(context.tokenizer.decode(list(tokens)))
    return "".join(pieces)
