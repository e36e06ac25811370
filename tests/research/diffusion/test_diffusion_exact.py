"""The diffusion methods' formulas, against Bayes' rule, enumeration and transformers' own passes."""

import math
from dataclasses import replace
from itertools import pairwise, permutations, product
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from alignkit import UserError
from alignkit.config.model import Model
from alignkit.config.schema import ComponentConfig
from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.core.terms import rows, tokens
from alignkit.decoding.completions import Request
from alignkit.decoding.context import DecodingContext
from alignkit.methods import METHODS
from alignkit.models.kinds import TrainingStart
from alignkit.models.loading import Loader
from alignkit.models.locate import locate
from alignkit.models.tokenizer import load_tokenizer
from alignkit.research.diffusion import losses as formulas
from alignkit.research.diffusion.decoder import Diffusion, Sampling
from alignkit.research.diffusion.denoiser import MASK, Denoiser, DiffusionConfig
from alignkit.research.diffusion.kind import DiffusionModel
from alignkit.research.diffusion.methods import importance, transitions
from tests.support import letters, runs, tiny

TEXT = (1, 4, 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_letter_model(tmp_path_factory.mktemp("letters"))


@pytest.fixture
def build(folder):
    """Gives a method with a random denoiser."""

    def built(name, length=4, shift=False, corpus=(), **options):
        method = METHODS[name](**ComponentConfig.parse(runs.small_diffusion(name)["method"] | options).options)
        loader = Loader(Model(name=folder, lora=None), torch.device("cpu"))
        kind = DiffusionModel(DiffusionConfig(name, method, length, shift))
        return method, kind.load_for_training(TrainingStart(loader, locate(folder), [], corpus, seed=0))

    return built


def copies(count, text=TEXT, time=None):
    times = (torch.arange(count) + 0.5) / count if time is None else torch.full([count], time)
    return Batch([Group(letters.PROMPT, (Answer(text),))] * count).attach(
        rows, time=times.double(), seed=torch.arange(count)
    )


def mean_loss(method, model, batch):
    """Of an answer."""
    with torch.no_grad():
        return sum(t.weight * float(t.values.sum()) for t in method.objective(model, batch).values()) / len(batch)


def sampled(model, folder, count, **options):
    decoder, context = (
        Diffusion(**options).for_kind(DiffusionModel(model.diffusion_config), None),
        DecodingContext(load_tokenizer(locate(folder)), frozenset()),
    )
    with torch.no_grad():
        return [c.tokens for c in decoder.decode(model, context, [Request(letters.PROMPT, i) for i in range(count)])]


def order_nlls(model, folder, text=TEXT):
    """Of the text when it is written in each order, by transformers with an open mask."""
    plain, mask = letters.generator(folder), model.parts.mask.weight[0]

    def nll(shown, place):
        embedded = plain.model.embed_tokens(torch.tensor(letters.PROMPT + text))
        embedded[[1 + i for i in range(len(text)) if i not in shown]] = mask
        logits = plain(inputs_embeds=embedded[None], attention_mask=torch.zeros(1, 1, *[len(embedded)] * 2)).logits[0]
        return -logits[1 + place - model.diffusion_config.shift].log_softmax(0)[text[place]]

    with torch.no_grad():
        return torch.stack([sum(nll(o[:i], o[i]) for i in range(len(o))) for o in permutations(range(len(text)))])


@pytest.mark.parametrize("shift", [False, True])
def test_the_masked_losses_are_the_mean_over_all_orders_which_bounds_the_likelihood(shift, build, folder):
    for name, options in (("ardm", {}), ("mdlm", {}), ("d3pm", {"cross_entropy_coef": 0})):
        method, model = build(name, shift=shift, **options)
        orders = order_nlls(model, folder)
        assert mean_loss(method, model, copies(3000)) == pytest.approx(
            orders.mean().item(), rel=0.015 if name == "ardm" else 0.05
        )
        assert method.bound(model, copies(3000)).sum().item() / 3000 == pytest.approx(orders.mean().item(), rel=0.05)
        assert orders.mean() > -(-orders).exp().mean().log()


def test_masks_are_revealed_with_the_chances_of_a_random_order(build, folder):
    _, model = build("mdlm", length=3)
    drawn = sampled(model, folder, 4000)
    exact = {text: (-order_nlls(model, folder, text)).exp().mean().item() for text in product(range(8), repeat=2)}
    assert sum(abs(drawn.count(text) / 4000 - p) for text, p in exact.items()) / 2 < 0.06


def test_a_uniform_denoiser_costs_ln_v_and_only_ardm_always_hides_a_token(build):
    (mdlm, model), (ardm, _) = build("mdlm"), build("ardm")
    model.transformer.lm_head.weight.data.zero_()
    assert mean_loss(ardm, model, copies(7)) == pytest.approx(3 * math.log(8))
    assert mean_loss(mdlm, model, copies(3000)) == pytest.approx(3 * math.log(8), rel=0.05)
    assert mdlm.draw_masks(copies(2000, time=0.3))[0].float().mean() == pytest.approx(0.3, abs=0.02)
    assert (ardm.draw_masks(copies(50, time=0.4))[0].view(50, 3).sum(1) == 2).all()
    nll = build("d3pm", num_timesteps=4)[0].bound_and_nll(model, copies(2000, time=0.6))[1]
    assert (nll > 0).float().mean() == pytest.approx(3 / 4, abs=0.02)


def test_attention_opens_from_the_causal_models_own(build, folder):
    _, model = build("mdlm", shift=True)
    batch, other = copies(1), copies(1, (1, 4, 5))

    def logits(own, bidirectional_rate):
        return model.head().logits(
            model.completion_states(own, model.embed(own.targets), bidirectional_rate=bidirectional_rate)
        )

    expected = letters.generator(folder)(torch.tensor([letters.PROMPT + TEXT])).logits[0, :-1]
    torch.testing.assert_close(logits(batch, 0), expected)
    torch.testing.assert_close(logits(other, 0), expected)
    assert (logits(batch, 1) - logits(other, 1)).abs().amax(1).min() > 1e-3


def matrices(name, model, method):
    """Each step's transition matrix, from the papers' definitions."""
    levels = method.level(torch.arange(method.num_timesteps + 1) / method.num_timesteps)
    if name != "nearest_neighbor":
        return [b / a * torch.eye(8).double() + (1 - b / a) / 8 for a, b in pairwise(levels)]
    unit = F.normalize(model.embedding_table(), dim=1)
    links = F.one_hot((unit @ unit.T).topk(3).indices[:, 1:], 8).sum(1).double()
    rates = (links + links.T) / 4 + transitions.LEAK / 8
    ages = method.transitions(model).duration(levels)
    return [torch.linalg.matrix_exp((b - a) * (rates - rates.sum(1).diag())) for a, b in pairwise(ages)]


@pytest.fixture(params=["uniform", "nearest_neighbor", "multinomial"])
def chain(request, build):
    options = {} if request.param == "multinomial" else {"transition": request.param, "num_neighbors": 2}
    method, model = build("d3pm" if options else "multinomial_diffusion", length=2, num_timesteps=3, **options)
    steps = matrices(request.param, model, method)
    products = [torch.eye(8).double(), steps[0], steps[0] @ steps[1], steps[0] @ steps[1] @ steps[2]]
    return SimpleNamespace(method=method, model=model, steps=steps, products=products)


def test_closed_forms_are_matrix_products_and_the_posterior_is_bayes_rule(chain):
    move, levels = chain.method.transitions(chain.model), chain.method.level(torch.arange(4) / 3)[:, None].expand(4, 8)
    eye = torch.eye(8).double()
    for t in (1, 2, 3):
        torch.testing.assert_close(move(eye, levels[0], levels[t]), chain.products[t])
        stays = chain.products[t].diag().mean()
        assert stays.item() == pytest.approx(levels[t, 0].item() * 7 / 8 + 1 / 8, abs=2e-3)
        joint = chain.products[t - 1] * chain.steps[t - 1][:, 5]  # [clean, earlier], and the noisy token is 5
        actual = transitions.posterior(move, eye, torch.full([8], 5), levels[t - 1], levels[t])
        torch.testing.assert_close(actual, joint / joint.sum(1, keepdim=True))
    torch.testing.assert_close(chain.products[3], torch.full_like(eye, 1 / 8))


def test_the_bound_and_the_sampler_match_the_enumerated_chain(chain, folder):
    method, model, clean = chain.method, chain.model, 2
    p, bound = torch.full([8], 1 / 8).double(), 0.0
    for t in (3, 2, 1):
        with torch.no_grad():
            guess = method.logits(model, copies(8, (0,)), torch.arange(8), torch.full([8], t / 3)).softmax(1).double()
        back, true = (
            F.normalize(x @ chain.products[t - 1] * chain.steps[t - 1].T, p=1)
            for x in (guess, torch.eye(8).double()[clean])
        )
        p, bound = p @ back, bound + chain.products[t][clean] @ (torch.xlogy(true, true) - true * back.log()).sum(1)
    with torch.no_grad():
        assert method.bound(model, copies(3000, (clean,))).mean().item() == pytest.approx(bound.item(), rel=0.04)
    assert bound > -p[clean].log()
    drawn = torch.tensor(sampled(model, folder, 3000, num_steps=3)).flatten()
    torch.testing.assert_close(drawn.bincount() / 3000, p.float(), atol=0.025, rtol=0)
    with patch.object(type(method), "logits", lambda self, model, batch, *_: 99.0 * F.one_hot(batch.targets, 8)):
        assert method.bound(model, copies(30)).abs().max() < 1e-4


def test_multinomial_diffusion_has_a_schedule_of_its_own():
    half = torch.tensor(0.5)
    cosine = math.cos(0.508 / 1.008 * math.pi / 2) / math.cos(0.008 / 1.008 * math.pi / 2)
    assert METHODS["multinomial_diffusion"]().level(half).item() == pytest.approx(cosine)
    assert METHODS["d3pm"]().level(half).item() == pytest.approx(cosine**2)


@pytest.mark.parametrize("name", ["multinomial_diffusion", "diffuseq"])
def test_times_follow_their_loss_and_weights_undo_that(name, build):
    method, model = build(name)
    run = SimpleNamespace(
        stop_tokens={7},
        state={"squared_loss": [1, 1, 1, 1, 36]},
        seed=lambda *key: hash(key[1:]),
        max_length=4,
        policy=None,
    )
    batch = next(method.updates(copies(1000), run)).batch
    assert (batch["time"] > 0.8).float().mean() == pytest.approx(0.02 + 0.9 * 0.6, abs=0.002)
    assert (batch["weight"] * batch["time"] ** 2).mean() == pytest.approx(1 / 3, abs=0.003)
    updates = method.updates(copies(4), run)
    next(updates)
    with pytest.raises(StopIteration):
        updates.send({f"squared_loss/{span}": 11.0 for span in range(importance.SPANS)})
    assert run.state["squared_loss"] == pytest.approx([2, 2, 2, 2, 33.5])
    some = batch.select([0, 1, 2])
    for key, term in method.objective(model, some).items():
        torch.testing.assert_close(
            method.weighted_objective(model, some)[key].values, term.values * some.spread(some["weight"]).float()
        )


def test_a_gaussian_step_back_gives_the_earlier_marginal_and_the_forward_covariance():
    torch.manual_seed(0)
    clean, level, earlier = torch.full([100_000, 1], 2.0), torch.full([100_000], 0.3), torch.full([100_000], 0.8)
    noisy = formulas.noised(clean, level, torch.randn_like(clean))
    mean, spread = formulas.gaussian_posterior(clean, noisy, level, earlier)
    back = mean + spread * torch.randn_like(clean)
    assert back.mean().item() == pytest.approx(2 * 0.8**0.5, abs=0.01)
    assert torch.cat([back, noisy], 1).T.cov()[0].tolist() == pytest.approx([0.2, 0.2 * (0.3 / 0.8) ** 0.5], abs=0.005)


@pytest.mark.parametrize("name", ["diffusion_lm", "diffuseq", "genie", "ar_diffusion"])
def test_an_oracle_of_two_texts_is_sampled_in_their_proportions(name, build, folder):
    method, model = build(name)
    texts, prior = torch.tensor([TEXT, (3, 3, 6)]), torch.tensor([0.75, 0.25])

    def predict(self, model, batch, source, noisy, time):
        clean, level = self.latent_table(model)[texts], formulas.sqrt_level(time).view(-1, 1, 3, 1)
        misfit = ((noisy.view(-1, 1, 3, 8) - level.sqrt() * clean).square() / (2 * (1 - level))).sum((2, 3))
        return torch.einsum("rk,ktl->rtl", (prior.log() - misfit).softmax(1), clean).flatten(0, 1)

    with patch.object(type(method), "predict", predict):
        drawn = sampled(model, folder, 300)
    assert set(drawn) == set(map(tuple, texts.tolist()))
    assert drawn.count(TEXT) / 300 == pytest.approx(0.75, abs=0.08)


def test_diffusion_lms_loss_is_the_papers_and_clamping_snaps_the_prediction(build, folder):
    method, model = build("diffusion_lm", anchor_coef=0)
    table, batch = method.latent_table(model).detach(), copies(400, time=0.5)
    with patch.object(type(method), "predict", lambda *_: table[batch.targets]):
        terms = method.objective(model, batch)
    assert terms["denoising_loss"].values.mean().item() == pytest.approx(0.01, rel=0.05)  # the noise of the first step
    assert terms["prior_loss"].values.mean().item() == pytest.approx(
        (1 - 0.9996**0.5) * table[list(TEXT)].square().mean().item(), rel=0.05
    )
    nearest = F.cross_entropy(-torch.cdist(table[list(TEXT)], table).square() / 2, torch.tensor(TEXT))
    assert terms["rounding_loss"].values.mean().item() == pytest.approx(nearest.item(), rel=0.1)
    with patch(
        "alignkit.research.diffusion.methods.diffusion_lm.gaussian_posterior", side_effect=formulas.gaussian_posterior
    ) as steps:
        sampled(model, folder, 1, num_steps=4, clamp=0.5)
    assert [all(v.tolist() in table.tolist() for v in call.args[0]) for call in steps.call_args_list] == [
        False,
        False,
        True,
        True,
    ]


def test_under_the_anchor_loss_a_step_takes_the_mean_embedding_by_the_tokens_chances(build, folder):
    method, model = build("diffusion_lm")
    table = method.latent_table(model).detach()
    far = 3 * table[:3].flip(1)
    with (
        patch.object(type(method), "predict", lambda *_: far),
        patch(
            "alignkit.research.diffusion.methods.diffusion_lm.gaussian_posterior", wraps=formulas.gaussian_posterior
        ) as steps,
    ):
        sampled(model, folder, 1, num_steps=1, clamp=0)
    torch.testing.assert_close(steps.call_args.args[0], (-torch.cdist(far, table).square() / 2).softmax(1) @ table)


def test_diffuseqs_prompt_lies_in_the_answers_space_and_never_changes(build, folder):
    method, model = build("diffuseq")
    with patch.object(Denoiser, "completion_states", autospec=True, side_effect=Denoiser.completion_states) as passes:
        sampled(model, folder, 1, num_steps=3)
    for call in passes.call_args_list:
        torch.testing.assert_close(call.args[3], model.parts.up(method.latent_table(model)[list(letters.PROMPT)]))


def test_genies_denoiser_attends_to_the_prompt_and_codefusion_rounds_its_decoders_output(build, folder):
    method, model = build("codefusion")
    batch, noisy = copies(1), torch.randn(3, 8)
    other = replace(batch, groups=[replace(batch.groups[0], prompt=(5, 6))])
    one, two = (
        method.predict(model, b, method.encode_prompts(model, b), noisy, torch.zeros(3)) for b in (batch, other)
    )
    assert not torch.allclose(one, two, atol=1e-3)
    model.parts.latents.weight.data = torch.eye(8)
    model.parts.decoder.down.bias.data[6] = 100
    assert sampled(model, folder, 2, num_steps=2) == [(6, 6, 6)] * 2
    assert method.objective(model, batch)["decoder_loss"].values.min() > 1000


@pytest.fixture
def run():
    context = DecodingContext(tiny.tokenizer(), frozenset([2]))
    return SimpleNamespace(context=context, stop_tokens=context.stop_tokens, max_length=90)


def document(text):
    return Group((1,), (Answer((*tiny.tokenizer().encode(text, add_special_tokens=False), 2)),))


@pytest.mark.parametrize("seed", range(5))
def test_putting_genies_span_back_restores_the_document(seed, run):
    whole = document("the red cat runs fast a blue dog sleeps good")
    cut = METHODS["genie"](pretraining=True).training_example(whole, Random(seed), run)
    span, place = tuple(t for t in cut.answers[0].tokens if t != 2), cut.prompt.index(MASK)
    assert (*cut.prompt[:place], *span, *cut.prompt[place + 1 :], 2) == whole.sequences[0]
    assert len(span) == 3 and len(cut.sequences[0]) == 90


def test_codefusion_hides_only_identifiers_and_keywords(run):
    code, method = document("if x in y:  # red\n\tf(12,'cat')"), METHODS["codefusion"](pretraining=True, mask_rate=1)
    examples = [method.training_example(code, Random(seed), run) for seed in range(6)]
    assert {example.answers for example in examples} == {method.filled(code, 90, {2}).answers}
    sources = {"".join("_" if t == MASK else tiny.tokenizer().decode([t]) for t in e.prompt[1:]) for e in examples}
    assert {source.replace("__", "_").replace(" _", "_") for source in sources} == {"", "____:  # red\n\t_(12,'cat')"}


def test_a_more_important_word_never_starts_noising_later(build):
    corpus = [Group((0,), (Answer(text),)) for text in [(1, 2, 3, 7), (1, 2, 7), (1, 4, 7), (1, 5, 5, 7)]]
    method, model = build("soft_masked", corpus=corpus)
    text, counts = (1, 3, 2, 7, 7), torch.tensor([0, 4, 2, 1, 1, 2, 0, 4]) + 1.0
    onsets = method.onsets(model.parts.counts.values, copies(1, text), torch.tensor(text))
    share, rarity = (counts / counts.sum())[[1, 3, 2]], torch.tensor([6 / 5, 6 / 2, 6 / 3]).log()
    weight = F.normalize(rarity, p=1, dim=0) + F.normalize(-share * share.log(), p=1, dim=0)
    assert onsets[weight.argsort(descending=True)].tolist() == pytest.approx([0, 1 / 3, 2 / 3])
    assert onsets[3:].tolist() == pytest.approx([2 / 3] * 2)
    logits = torch.arange(9.0).expand(5, 9)
    with patch.object(type(method), "logits", lambda *_: logits):
        terms = method.objective(model, copies(1, text, time=0.499))
    nll = -logits[0].log_softmax(0)
    torch.testing.assert_close(terms["clean_loss"].values, nll[list(text)] / 2)
    torch.testing.assert_close(terms["masked_loss"].values, nll[torch.tensor(text).where(onsets > 0.5, 8)])


def test_ar_diffusions_left_is_cleaner():
    method, batch = METHODS["ar_diffusion"](num_timesteps=50), copies(1, (1,) * 10)
    steps = torch.stack([method.times(batch, torch.tensor([s / 58])) * 50 for s in range(59)]).round()
    assert (steps.diff(dim=1) >= 0).all() and (steps.diff(dim=0) >= 0).all()
    assert (steps[0] == 0).all() and (steps[-1] == 49).all()
    assert steps[9].tolist() == [round(49 * n / 20) for n in range(10)]


@pytest.mark.parametrize(
    ("options", "hot"), [({"projection": "greedy"}, 1), ({}, 1), ({"projection": "multi_hot", "top_k": 2}, 2)]
)
def test_projection_leaves_a_clean_vector_unchanged(options, hot):
    clean, batch = formulas.almost_one_hot(torch.tensor(TEXT), 8, 5), copies(1, (MASK,) * 3)
    sampling = Sampling(Diffusion(**options), None, batch.attach(tokens, gap=torch.zeros(3).bool()), 1)
    guess, projected = METHODS["ssd_lm"]().projected(clean + torch.arange(8) / 99, sampling, 0)
    assert tuple(guess.tolist()) == TEXT and (projected > 0).sum(1).tolist() == [hot] * 3
    assert torch.equal(projected, clean) == (hot == 1)


@pytest.mark.parametrize("options", [{"projection": "multi_hot"}, {"projection": "greedy", "top_p": 0.9}], ids=str)
def test_a_projection_that_would_ignore_or_keep_everything_is_refused(options):
    with pytest.raises(UserError, match=r"decoder\.projection"):
        Diffusion(**options).for_kind(DiffusionModel(SimpleNamespace(process=METHODS["tess"]())), None)


def test_ssd_lm_writes_block_after_block_on_clean_text(build, folder):
    method, model = build("ssd_lm", length=6, block_size=2)
    with patch.object(Denoiser, "completion_states", autospec=True, side_effect=Denoiser.completion_states) as passes:
        (text,) = sampled(model, folder, 1, num_steps=2)
    read = [(call.args[1].groups[0].prompt[1:], len(call.args[2])) for call in passes.call_args_list]
    assert read == [(text[:start], size) for start, size in ((0, 2), (2, 2), (4, 1)) for _ in range(2)]
    whole, run = Group((0,), (Answer((1, 2, 7)),)), SimpleNamespace(max_length=9, stop_tokens={7})
    blocks = {
        (g.prompt, g.answers[0].tokens) for g in (method.training_example(whole, Random(i), run) for i in range(9))
    }
    assert blocks == {((0,), (1, 2)), ((0, 1, 2), (7, 7))}


def test_tess_reads_its_own_prediction_without_a_gradient(build, folder):
    method, model = build("tess")
    batch, mixtures, time = copies(1), torch.randn(3, 8).softmax(1), torch.zeros(3)
    once, twice = (
        method.training_input(model, batch.attach(rows, self_conditioned=torch.tensor([f])), mixtures, time)
        for f in (False, True)
    )
    torch.testing.assert_close(2 * twice - once, method.logits(model, batch, mixtures, time).softmax(1))
    assert torch.equal(once, mixtures) and not twice.requires_grad
    assert sampled(model, folder, 9, num_steps=4) != sampled(
        build("tess", self_conditioning_rate=0)[1], folder, 9, num_steps=4
    )
