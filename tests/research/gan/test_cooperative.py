"""The decoders that consult a discriminator, against beam search and brute force."""

import math
import re
from collections import Counter
from dataclasses import replace
from random import Random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import alignkit
from alignkit import UserError
from alignkit.api.infer.model import InferenceModel
from alignkit.config.model import Model
from alignkit.config.schema import Reward
from alignkit.decoding.completions import Request
from alignkit.decoding.guide import Guide
from alignkit.models.network import Network
from alignkit.models.prefix_cache import PrefixCache
from alignkit.research.gan.decoders.coop_mcts import CoopMCTS, Node
from alignkit.research.gan.decoders.das_local import DASLocal
from alignkit.rewards.combined import Rewards
from tests.support import letters, tiny

PROMPTS = [{"prompt": prompt} for prompt in ("a", "b c", "g f e", "d")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_letter_model(tmp_path_factory.mktemp("letters"))


@pytest.fixture(scope="module")
def judge(model, tmp_path_factory):
    return letters.save_discriminator(tmp_path_factory.mktemp("judge"), model)


def generated(model, reward=None, prompts=PROMPTS, **decoder):
    options = {"decoder": {"max_new_tokens": 5} | decoder} | ({"reward": reward} if reward else {})
    return [row["completion"] for row in alignkit.generate(model, prompts, options)]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "gemma2", "lfm2"])
def test_the_prefix_cache_equals_whole_passes_whatever_is_extended_or_freed(architecture, tmp_path):
    network = InferenceModel(Model(name=tiny.save_model(tmp_path, architecture)), {}).runner.network
    random, known = Random(0), [(5, 6, 7), (5, 6, 9, 9), (8,)]
    with torch.no_grad():
        cache = PrefixCache(network, known)
        for _ in range(12):
            asked = [random.choice(known) + tuple(random.choices(range(5, 9), k=random.randint(0, 2))) for _ in "abcd"]
            torch.testing.assert_close(cache.states(asked), network.last_states(asked), atol=1e-4, rtol=1e-4)
            cache.keep(known := random.sample(known + asked, 3))


@pytest.mark.parametrize("deaf", [{"name": "das_local", "alpha": 0}, {"name": "cooperative_beam", "weights": [0]}])
def test_without_the_discriminators_say_it_is_beam_search(deaf, model, judge):
    beams = generated(model, name="beam", num_beams=3)
    assert generated(model, judge, num_beams=3, **deaf) == beams
    assert generated(model, judge, num_beams=3, name=deaf["name"]) != beams


@pytest.mark.parametrize("alpha", [0.3, 3])
def test_a_full_beam_and_enough_samples_find_the_best_of_all_answers(alpha, model, judge):
    every, rater = letters.answers(2), letters.discriminator(judge)
    likelihood = letters.logp(letters.generator(model), every) / torch.tensor(list(map(len, every)))

    def best(bonus):
        return [letters.text(every[(likelihood + alpha * bonus).argmax()])]

    as_it_stands, whole = letters.logits(rater, every), letters.logits(rater, list(map(letters.closed, every)))
    options = {"prompts": PROMPTS[:1], "max_new_tokens": 2}
    full = options | {"num_beams": 64, "num_candidates": 64}
    assert generated(model, judge, name="das_local", alpha=alpha, **full) == best(F.logsigmoid(as_it_stands))
    assert generated(model, judge, name="cooperative_beam", weights=[alpha], **full) == best(as_it_stands)
    assert generated(model, judge, name="das_global", alpha=alpha, n=600, **options) == best(F.logsigmoid(whole))


def test_cooperative_beam_learns_to_heed_the_scorer_that_marks_the_rows_own_answers(model, caplog):
    def count(letter):
        return {"source": lambda completions: [text.count(letter) for text in completions], "name": letter}

    rows = tiny.write_rows("rows.jsonl", [{"prompt": "a", "completion": " c c c c"}] * 64)
    options = {"name": "cooperative_beam", "max_new_tokens": 4, "prompts": PROMPTS[:1]}
    rewards = [count("c"), count("z")]
    with caplog.at_level("INFO"):
        (decoded,) = generated(model, rewards, fit_on=rows, learning_rate=0.02, **options)
    useful, useless = map(float, re.search(r"decoder\.weights=\[(.*),(.*)\]", caplog.text).groups())
    own, found = letters.logp(letters.generator(model), [(2,) * 4, tuple(map(tiny.LETTERS.index, decoded.split()))]) / 4
    assert own.item() + 4 * useful == pytest.approx(found.item() + decoded.count("c") * useful, abs=0.01)
    assert useful > 0 == useless


def searched(decoder, model, value, prompt=letters.PROMPT):
    """The roots of one search, with every question answered by a whole pass of transformers."""
    context, roots, reply = InferenceModel(Model(name=model), {}).context, [Node(visits=1)], None
    search, network = decoder.search(context, Request(prompt, 0), roots), letters.generator(model)
    while question := send(search, reply):
        kind, tokens = question
        logits = network(torch.tensor([prompt + tokens])).logits[:, -1]
        reply = value(tokens) if kind == "value" else decoder.children(logits)[0]
    return roots


def send(search, reply):
    try:
        return search.send(reply)
    except StopIteration:
        return None


def test_an_exhausted_tree_holds_the_highest_value_and_leads_to_it(model):
    values = {answer: Random(i).random() / 2 for i, answer in enumerate(letters.answers(2))} | {(5, 1): 0.9}
    decoder = CoopMCTS(max_new_tokens=2, num_simulations=600, top_p=1, c_puct=15)
    asked = Counter()
    roots = searched(decoder, model, lambda tokens: asked.update([tokens]) or values.get(tokens, 0.0))
    assert asked.keys() >= values.keys() and set(asked.values()) == {1}  # the kept subtree is not scored again
    assert roots[0].value == max(values.values()) == values[roots[-1].tokens]
    assert roots[0].visits == 601 < roots[1].visits


def test_visits_add_up_and_selection_follows_puct():
    decoder, root = CoopMCTS(c_puct=1), Node(visits=1)
    priors, values = [(0, 0.6), (1, 0.4)], {(0,): 0.1, (1,): 0.9}
    order = []
    with patch.object(CoopMCTS, "ended", lambda self, context, request, tokens: len(tokens) == 3):
        for _ in range(30):
            simulation, reply = decoder.simulate(None, None, root), None
            while question := send(simulation, reply):
                order += [question[1]] * (question[0] == "value")
                reply = priors if question[0] == "children" else values.get(question[1], 0.2)
    # 0.6 > 0.4; then 0.1 + 0.6 * sqrt(2) / 2 = 0.524 < 0.4 * sqrt(2) = 0.566; then 0.9 leads.
    assert order[:3] == [(0,), (1,), (1, 0)]
    assert root.visits == 31 and root.value == 0.9
    assert all(node.visits == 1 + sum(c.visits for c in node.children) for node in root.visited() if not node.ended)


def test_the_children_are_the_nucleus():
    (children,) = CoopMCTS(top_p=0.7).children(torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log())
    assert dict(children) == pytest.approx({1: 2 / 3, 3: 1 / 3})


def test_the_batched_search_with_caches_equals_the_plain_one_and_reads_each_token_once(model, judge):
    decoder, rater = CoopMCTS(max_new_tokens=5, num_simulations=12, c_puct=1), letters.discriminator(judge)
    expected, scored = [], []
    for row in PROMPTS:
        prompt = tuple(map(tiny.LETTERS.index, row["prompt"].split()))

        def value(tokens, prompt=prompt):
            scored.append(tokens)
            return float(rater.score(rater.model(torch.tensor([prompt + tokens])).last_hidden_state[0, -1]).sigmoid())

        expected.append(letters.text(searched(decoder, model, value, prompt)[-1].tokens))
    with patch.object(Network, "forward_packed", autospec=True, side_effect=Network.forward_packed) as passes:
        assert generated(model, judge, name="coop_mcts", **decoder.model_dump()) == expected
    assert sum(call.args[1].size for call in passes.call_args_list) < 2 * len(scored) + 40
    assert passes.call_count < len(scored)
    assert expected != generated(model, name="greedy")


@pytest.mark.parametrize("name", ["das_local", "das_global", "cooperative_beam", "coop_mcts"])
def test_any_scorer_guides_and_the_batch_does_not_matter(name, llama, tmp_path):
    renderer = {"source": tiny.save_encoder(tmp_path / "bert", ["no", "yes"]), "label": "yes"}
    prompts = [{"prompt": row["prompt"]} for row in tiny.pairs(3)]
    decoder = {"name": name, "max_new_tokens": 3} | ({"num_simulations": 4} if name == "coop_mcts" else {})
    options = {
        "decoder": decoder,
        "reward": [renderer, lambda completions: [-len(c[0]["content"]) for c in completions]],
    }
    together = alignkit.generate(llama, prompts, options)
    assert alignkit.generate(llama, prompts, options | {"micro_batch_tokens": 1}) == together
    assert alignkit.generate(llama, prompts, options | {"reward": renderer}) != together


def test_a_scorer_of_whole_texts_is_warned_of_where_prefixes_are_scored(model, judge, tmp_path, caplog):
    whole = letters.save_discriminator(tmp_path / "whole", model, prefixes=False)
    generated(model, judge, name="das_local")
    generated(model, whole, name="das_global")
    assert "whole texts only" not in caplog.text
    generated(model, whole, name="das_local")
    assert "whole texts only" in caplog.text


@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        ({"name": "das_local", "num_candidates": 2}, "at least num_beams"),
        ({"name": "cooperative_beam", "weights": [1, 2]}, "one weight for each"),
        ({"name": "cooperative_beam", "fit_on": "absent.jsonl"}, "no such file"),
    ],
)
def test_faults_are_found_before_weights_load(decoder, message, model, judge, no_weights):
    with pytest.raises(UserError, match=message):
        generated(model, judge, **decoder)


@pytest.mark.parametrize("size", [1, 2, 3, None])
def test_chunks_take_a_pass_each_and_single_tokens_are_plain_sampling(size, llama):
    prompts = [{"prompt": "the blue dog"}]
    with patch.object(PrefixCache, "states", autospec=True, side_effect=PrefixCache.states) as passes:
        chunked = generated(llama, prompts=prompts, name="chunked", chunk_size=size, max_new_tokens=7)
    assert passes.call_count == math.ceil(7 / (size or 7))
    assert (chunked == generated(llama, prompts=prompts, name="sample", max_new_tokens=7)) == (size == 1)


def test_an_answer_that_met_a_stop_string_is_judged_as_training_saw_it(tmp_path):
    model = tiny.save_letter_model(tmp_path / "model")
    runner, judge = InferenceModel(Model(name=model), {}), letters.save_discriminator(tmp_path / "judge", model)
    reward = Rewards([Reward(source=judge)])
    reward.load(runner._loader)
    request, context = Request(letters.PROMPT, 0, row={"prompt": "a"}), replace(runner.context, reward=reward)
    with torch.no_grad():
        values = Guide(DASLocal(stop_strings=" c"), context, [request])([(0, (1, 2)), (0, (1, 3))])
        expected = letters.logits(letters.discriminator(judge), [(1, letters.END), (1, 3)])
    torch.testing.assert_close(values, expected)
