"""`alignkit eval`: each metric against paper, plain transformers or its library."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from mauve import compute_mauve
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import alignkit
from alignkit import UserError
from alignkit.core.files import read_lines
from alignkit.decoding.completions import Completion
from alignkit.decoding.sampler import LocalSampler
from alignkit.evaluation import repetition
from alignkit.evaluation.bootstrap import Bootstrap
from alignkit.evaluation.judges import QUESTION, length_controlled
from alignkit.evaluation.mauve_score import mauve_score
from tests.api.train.test_training import margins, with_adapter
from tests.support import runs, tiny

SHORT = {"decoder.max_new_tokens": 8}


def ready(name, texts):
    return tiny.write_rows(f"{name}.jsonl", [{"completion": text} for text in texts])


def prompts(count):
    return [{"prompt": f"red {i}"} for i in range(count)]


def values(result, candidate):
    return {name: estimate["value"] for name, estimate in result["systems"][candidate]["figures"].items()}


def test_degeneration_on_paper_with_blank_answers_and_loops_that_words_miss():
    metrics = ["loop_rate", "seq_rep_2", "distinct_1", "diversity", "length"]
    result = alignkit.eval(
        ready("a", ["a a a a", "a b c", "", "x" + "\n" * 12]), prompts(4), {"metrics": metrics}, out="e"
    )
    assert values(result, "a.jsonl") == pytest.approx(
        {
            "loop_rate": 1 / 4,
            "seq_rep_2": (2 / 3 + 10 / 12) / 4,
            "seq_rep_2_words": 2 / 3 / 4,
            "distinct_1": 4 / 8,
            "diversity": (1 - 2 / 3 / 4) * (1 - 1 / 2 / 4),
            "length": (4 + 3 + 0 + 13) / 4,
            "empty_rate": 1 / 4,
        }
    )
    assert {figure["count"] for figure in result["systems"]["a.jsonl"]["figures"].values()} == {4}
    assert any("1 blank completions" in note for note in result["notes"])


@given(st.text("abc", max_size=40))
def test_loops_and_distinct_n_match_their_definitions(text):
    loops = any(
        size >= max(times * period, least) and text[-size:][period:] == text[-size:][:-period]
        for times, least in repetition.LOOPS
        for size in range(1, len(text) + 1)
        for period in range(1, size)
    )
    assert repetition.ends_in_loop(text) == loops
    assert repetition.ends_in_loop(text + "xyzw" * 3) and not repetition.ends_in_loop(text * 9 + "!")
    ((distinct, total),) = repetition.distinct_shares([text], 2)
    assert distinct == pytest.approx(total * (1 - repetition.seq_rep(text, 2)))


def test_overlap_metrics_equal_their_libraries():
    pairs = tiny.pairs(6, chat=False)
    references, texts = [row["chosen"] for row in pairs], [row["chosen"][:25] + row["rejected"][:20] for row in pairs]
    result = alignkit.eval(ready("a", texts), pairs, {"metrics": ["bleu", "rouge", "self_bleu"]}, out="e")
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    rouges = np.mean(
        [[s.fmeasure for s in scorer.score(r, t).values()] for r, t in zip(references, texts, strict=True)], 0
    )
    peers = [sacrebleu.sentence_bleu(text, texts[:i] + texts[i + 1 :]).score for i, text in enumerate(texts)]
    expected = [sacrebleu.corpus_bleu(texts, [references]).score / 100, *rouges, np.mean(peers) / 100]
    assert list(values(result, "a.jsonl").values()) == pytest.approx(expected) and min(expected) > 0.05
    assert list(values(result, "references")) == ["self_bleu"]
    same = alignkit.eval(ready("b", ["a b c d e"] * 6), pairs, ["metrics=self_bleu"], out="e")
    assert values(same, "b.jsonl")["self_bleu"] == pytest.approx(1)


def test_perplexity_accuracy_and_rep_equal_transformers_and_text_is_cut_after_its_prefix(recipe, llama):
    rows = [{"text": row["rejected"] * 3} for row in tiny.pairs(4, chat=False)]
    alignkit.train(recipe, {"method": "sft", "data.train": {"path": rows}, "train.max_steps": 30})
    result = alignkit.eval("run", rows, SHORT | {"prefix_tokens": 3}, out="e")
    model, tokenizer, table = with_adapter(llama, "run"), tiny.tokenizer(), []
    for row, answers in zip(rows, read_lines(Path("e/answers.jsonl")), strict=True):
        ids = tokenizer.encode(row["text"] + "</s>")
        assert answers["prompt"] == tokenizer.decode(ids[1:4])
        assert answers["answers"]["references"] == tokenizer.decode(ids[4:-1][:8])
        for i, logp in enumerate(model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1), start=1):
            guess = logp.argmax().item()
            rep = np.mean([guess in ids[:i][-window:] for window in (16, 32, 128, 512)])
            table.append([-logp[ids[i]].item(), guess == ids[i], rep, rep * (guess != ids[i])])
    nll, *expected = np.mean(table, 0)
    found = [values(result, "run")[name] for name in ("perplexity", "token_accuracy", "rep", "wrep")]
    assert found == pytest.approx([math.exp(nll), *expected], rel=1e-4) and found[2] > found[3] > 0


def embedded(folder, texts, pool):
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        vectors = [pool(model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0]) for text in texts]
    return torch.nn.functional.normalize(torch.stack(vectors)).numpy()


def test_coherence_and_mauve_equal_plain_embeddings(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("alignkit.evaluation.quality.MAUVE_RESAMPLES", 3)
    rows, renderer = tiny.pairs(100, chat=False), tiny.save_encoder(tmp_path / "bert")
    options = {"metrics": ["coherence", "mauve"], "coherence_model": renderer, "mauve_model": llama}
    candidates = [ready(key, [row[key] for row in rows]) for key in ("rejected", "chosen", "prompt")]
    result = alignkit.eval(candidates, rows, options, out="e")
    asked, said = (
        embedded(renderer, [row[key] for row in rows], lambda h: h.mean(0)) for key in ("prompt", "rejected")
    )
    sides = (embedded(llama, [r["prompt"] + r[key] for r in rows], lambda h: h[-1]) for key in ("chosen", "rejected"))
    expected = {"coherence": (asked * said).sum(1).mean(), "mauve": compute_mauve(*sides).mauve}
    assert values(result, "rejected.jsonl") == pytest.approx(expected, abs=1e-3)
    assert (values(result, "chosen.jsonl")["mauve"], values(result, "prompt.jsonl")["coherence"]) == pytest.approx(
        (1, 1)
    )


@pytest.mark.parametrize(("count", "shift"), [(100, 0.3), (125, 1.0)])
def test_mauve_equals_its_library_and_prints_no_warning(count, shift, capfd):
    human, generated = np.random.RandomState(0).normal(size=(2, count, 16)).astype(np.float32)
    generated += shift
    value = mauve_score(human, generated)
    assert capfd.readouterr().err == ""
    assert value == compute_mauve(human, generated).mauve and 0 < value < 1


THINKING = "<think>hmm, France</think>Paris"


@pytest.mark.parametrize("reference", ["Paris", THINKING])
def test_text_metrics_read_no_candidates_inline_reasoning_but_functions_do(reference, llama, monkeypatch):
    def generate(sampler, requests):
        return [Completion((1,), THINKING, True) for _ in requests]

    def sees_tags(completions, **kwargs):
        return [float("<think>" in completion[0]["content"]) for completion in completions]

    monkeypatch.setattr(LocalSampler, "__call__", generate)
    rows = [{"prompt": [tiny.user("The capital?")], "completion": [{"role": "assistant", "content": reference}]}]
    candidates = {"plain": ready("plain", ["Paris"]), "inline": ready("inline", [THINKING]), "model": llama}
    result = alignkit.eval(candidates, rows, {"metrics": ["exact_match", "length"], "reward": sees_tags}, out="e")

    assert [values(result, name)["exact_match"] for name in candidates] == [1, 1, 1]
    assert len({values(result, name)["length"] for name in result["systems"]}) == 1
    assert [values(result, name)["reward"] for name in result["systems"]] == [0, 1, 1, reference == THINKING]


def test_after_a_plain_prompt_think_tags_are_text():
    rows = [{"prompt": "The capital?", "completion": "Paris"}]
    result = alignkit.eval(ready("inline", [THINKING]), rows, ["metrics=exact_match"], out="e")
    assert values(result, "inline.jsonl")["exact_match"] == 0


def test_preference_accuracy_and_kl_are_against_the_runs_reference_model(recipe, llama, reward_run):
    alignkit.train(recipe, {"method": "sft", "output_dir": "sft"})
    alignkit.train(recipe, {"model.name": "sft"})
    rows = tiny.pairs(8, seed=5)
    options = {"metrics": ["preference_accuracy", "kl"], "decoder": {"name": "sample", "max_new_tokens": 5}}
    result = alignkit.eval(["run", reward_run], rows, options, out="e")
    tuned, start, kl = with_adapter(llama, "run"), with_adapter(llama, "sft"), []
    for row in read_lines(next(Path("e/generations").iterdir())):
        asked = tiny.tokenizer().apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        new = row["completion_ids"]
        p, q = (m(torch.tensor([asked + new])).logits[0, len(asked) - 1 :].log_softmax(-1) for m in (tuned, start))
        kl.append((p - q)[range(len(new)), new].sum().item())
    found, longer = values(result, "run"), [len(str(row["chosen"])) > len(str(row["rejected"])) for row in rows]
    assert found["kl"] == pytest.approx(np.mean(kl), abs=1e-4)
    assert found["preference_accuracy"] == (margins(tuned, start, rows) > 0).float().mean()
    assert found["longer_answer_accuracy"] == np.mean(longer)
    scores = [row["scores"] for row in alignkit.score(reward_run, rows)]
    assert values(result, "rm")["preference_accuracy"] == np.mean([a > b for a, b in scores])


@pytest.mark.parametrize("judge", ["reward model", "language model"])
def test_a_model_against_itself_wins_half(judge, llama, reward_run):
    options = SHORT | {"decoder.name": "sample", "judge": reward_run if judge == "reward model" else llama}
    _, second = list(alignkit.eval([llama, llama], prompts(5), options, out="e")["systems"].values())
    assert second["figures"]["win_rate"] == {"value": 0.5, "low": 0.5, "high": 0.5, "count": 5}
    assert all(difference["within_noise"] for difference in second["differences"].values())


def test_a_language_model_judges_both_orders_and_disagreement_is_a_tie(tmp_path):
    judge, rows, tokenizer = tiny.save_model(tmp_path / "judge"), tiny.pairs(12, chat=False), tiny.tokenizer()
    model = AutoModelForCausalLM.from_pretrained(judge).requires_grad_(False)

    def state(*texts):
        question = [tiny.user(QUESTION.format(*texts))]
        ids = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
        return model.model(torch.tensor([ids])).last_hidden_state[0, -1]

    orders = [("chosen", "rejected"), ("rejected", "chosen")]
    states = torch.stack([state(row["prompt"], row[a], row[b]) for row in rows for a, b in orders])
    # A head that says A in both orders for six rows, follows `chosen` for four, and `rejected` for two.
    says_a = torch.tensor([1.0, 1.0] * 6 + [1.0, -1.0] * 4 + [-1.0, 1.0] * 2)
    a, b = tokenizer.convert_tokens_to_ids(["A", "B"])
    model.lm_head.weight[a] = model.lm_head.weight[b] + torch.linalg.pinv(states) @ says_a
    model.save_pretrained(judge)
    candidates = [ready(key, [row[key] for row in rows]) for key in ("rejected", "chosen")]
    result = alignkit.eval(candidates, rows, {"judge": judge, "metrics": []}, out="e")
    found = values(result, "chosen.jsonl")
    assert (found["win_rate"], found["tie_rate"]) == pytest.approx((7 / 12, 6 / 12))


def test_length_control_removes_wins_that_length_explains():
    extra = np.random.RandomState(0).normal(1, 1, 4000)
    by_length = np.tanh(extra / np.sqrt(np.mean(extra**2))) * 3
    for lead, expected in ((0, 0.5), (1, 0.731)):
        wins = 1 / (1 + np.exp(-lead - by_length))
        assert wins.mean() > expected + 0.1
        assert length_controlled(wins, extra, np.ones(4000)) == pytest.approx(expected, abs=0.002)


def test_intervals_are_as_wide_as_theory_says_and_differences_are_paired():
    sample = np.random.RandomState(0).normal(size=400)
    bootstrap = Bootstrap(range(400))
    estimate = bootstrap.mean(sample).estimate()
    assert estimate["high"] - estimate["low"] == pytest.approx(2 * 1.96 * sample.std() / 20, rel=0.1)
    difference = (bootstrap.mean(sample + 0.01) - bootstrap.mean(sample)).estimate()
    assert (difference["low"], difference["high"]) == pytest.approx((0.01, 0.01))
    doubled = Bootstrap([*range(400)] * 2).mean(np.tile(sample, 2)).estimate()
    assert doubled == pytest.approx(estimate | {"count": 800})  # a prompt that recurs is no more evidence


def test_the_command_prints_its_decoder_and_keeps_generations_for_new_metrics(cli, online, llama, monkeypatch):
    alignkit.train(online)
    arguments = ["eval", llama, "run", "--data", "pairs.jsonl", "--out", "e", "decoder.max_new_tokens=6"]
    arguments += ["models.blocked={name: run, decoder: {no_repeat_ngram_size: 1}}"]
    code, stdout, _ = cli(*arguments, "metrics=[length]")
    assert code == 0 and "length (n=10)" in stdout and "references" in stdout
    assert 'Decoder of blocked: name="greedy" max_new_tokens=6' in stdout
    generated = [row["completion"] for row in alignkit.generate("run", "pairs.jsonl", ["decoder.max_new_tokens=6"])]
    assert [row["answers"]["run"] for row in read_lines(Path("e/answers.jsonl"))] == generated

    monkeypatch.setattr(LocalSampler, "__call__", lambda *_: pytest.fail("it generated again"))
    code, stdout, _ = cli(*arguments, "metrics=[stop_rate]", "reward=rewards.py:count", "judge=rewards.py:count")
    assert "The judge rewards.py:count was also the training reward of run" in stdout
    reward = values(json.loads(Path("e/eval.json").read_text()), "run")["reward"]
    assert reward == pytest.approx(np.mean([text.count("e") for text in generated]))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("metrics=[blue]", "Did you mean `bleu`"),
        ("metrics=[bleu]", "`bleu` needs references"),
        ("metrics=[preference_accuracy]", "needs pairs"),
        ("metrics=[win_rate]", "`judge` is not set"),
        ("metrics=[mauve]", "at least 100"),
        ("models.b=short.jsonl", "has 1 rows, and the data 2"),
        ("models.b=other.jsonl", r"other\.jsonl, line 2: has another prompt"),
        ("models.b=absent.jsonl", "no such file"),
        ("decoder.top_k=3", r"decoder\.top_k: unknown key"),
    ],
)
def test_faults_are_found_before_anything_is_generated(override, message, llama, no_weights):
    ready("short", ["a"])
    tiny.write_rows("other.jsonl", [{"prompt": "red 0", "completion": "a"}] * 2)
    with pytest.raises(UserError, match=message):
        alignkit.eval(llama, prompts(2), [override], out="e")
    assert not Path("e").exists()


def test_few_rows_claim_no_difference_and_a_share_of_none_keeps_an_interval():
    few = alignkit.eval([ready("a", ["a"] * 3), ready("b", ["a b"] * 3)], prompts(3), out="few")
    assert few["systems"]["b.jsonl"]["differences"]["length"]["within_noise"] and "3 prompts" in few["notes"][0]
    many = alignkit.eval([ready("a", ["a"] * 32), ready("b", ["a b"] * 32)], prompts(32), out="many")["systems"]
    assert not many["b.jsonl"]["differences"]["length"]["within_noise"]
    assert many["b.jsonl"]["figures"]["loop_rate"]["high"] == pytest.approx(0.1072, abs=1e-4)  # Wilson, 0 of 32


def test_metrics_over_different_rows_have_no_difference():
    rows = [{"prompt": f"p{i}", "completion": "a " * (1 + 8 * (i % 2)), "label": i % 2 == 0} for i in range(40)]
    result = alignkit.eval(tiny.write_rows("a.jsonl", rows), rows, ["metrics=length"], out="e")
    assert result["systems"]["references"]["differences"] == {}


def test_loops_and_overlap_show_in_any_script():
    texts = ["ok" + "0" * 100, "ha" * 40, "ok" + " " * 40, "我很好" * 8, "Сегодня идёт сильный дождь"]
    rows = [{"prompt": f"p{i}", "completion": text} for i, text in enumerate(texts)]
    result = alignkit.eval(ready("a", texts), rows, {"metrics": ["loop_rate", "bleu", "rouge"]}, out="e")
    figures = {name: figure["value"] for name, figure in result["systems"]["a.jsonl"]["figures"].items()}
    assert (figures["loop_rate"], figures["bleu"], figures["rouge_l"]) == pytest.approx((0.8, 1, 1))


def test_a_spreadsheet_of_generations_answers_chat_prompts():
    Path("a.csv").write_text("prompt,completion,finished\r\ncafe\u0301\u00a0one ,,TRUE\r\ntwo,b,false\r\n")
    rows = [{"prompt": [tiny.user(text)]} for text in ("caf\u00e9 one", "two")]
    figures = alignkit.eval("a.csv", rows, out="e")["systems"]["a.csv"]["figures"]
    assert figures["stop_rate"]["value"] == figures["empty_rate"]["value"] == 0.5
    with pytest.raises(UserError, match="surrogate"):
        alignkit.eval(ready("b", ["a", "b \ud83d"]), rows, out="f")
    with pytest.raises(UserError, match="whether they `finished`"):
        alignkit.eval(ready("c", ["a", "b"]), rows, ["metrics=stop_rate"], out="f")


def test_a_missing_extra_gives_its_install_command(llama, no_weights, monkeypatch):
    monkeypatch.setattr("alignkit.core.errors.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"`rouge`: .*pip install 'alignkit\[metrics\]'"):
        alignkit.eval(llama, tiny.pairs(2), ["metrics=rouge"], out="e")


def test_a_run_measures_what_eval_does_without_disturbing_training(recipe, llama, reward_run):
    options = {"metrics": ["seq_rep_1", "perplexity", "kl"], "judge": reward_run, "decoder": {"max_new_tokens": 8}}
    periodic = {"eval": options, "data.eval": "pairs.jsonl", "train.eval_steps": 2}
    summary = alignkit.train(recipe, periodic)
    alignkit.train(recipe, ["output_dir=plain"])
    runs.assert_same_run("run", "plain")
    expected = values(alignkit.eval([llama, "run"], "pairs.jsonl", options, out="e"), "run")
    assert {name: summary["eval"][name]["value"] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert ["eval_perplexity" in line for line in runs.metrics("run")] == [False, True, True]
