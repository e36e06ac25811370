"""Two real processes on loopback, against one."""

import json
from pathlib import Path

import pytest
import yaml

import alignkit
from alignkit.engine.evaluator import flatten
from alignkit.methods import METHODS
from tests import pages, runs, tiny
from tests.launching import CONFIGS, launch, strict_zero

pytestmark = pytest.mark.distributed

#: Options under which a method has more to get wrong. One that is not named here runs with its defaults.
OPTIONS = {
    "ppo": {"sft_coef": 0.1, "num_mini_batches": 2},
    "grpo": {"num_generations": 3, "beta": 0.1},
    "sequence_unlikelihood": {"ngram_size": 1, "penalize": ["repeats", "random"]},
}
CORE = ("dpo", "kto", "ppo", "grpo", "full", "critic", "own")


def every_method(reward):
    for name in (name for name in METHODS if name not in (*runs.GANS, *runs.DIFFUSIONS, "discriminator", "rag", "npm")):
        case, default = {"method": {"name": name, **OPTIONS.get(name, {})}}, METHODS[name].default_decoder
        if default:  # with these stop strings, the ranks' answers end at different steps
            beams = {key: 2 for key in default.options if key.startswith("num_beam")}
            case["decoder"] = {"max_new_tokens": 4 if beams else 12, "stop_strings": ["a", "s"], **beams}
        yield name, case | ({"reward": reward} if METHODS[name].online else {})


@pytest.mark.parametrize(
    ("backend", "everything"),
    [
        ("zero3", False),
        ("ddp", True),
        ("zero2", False),
        pytest.param("zero1", False, marks=pytest.mark.slow),
        pytest.param("zero3", True, marks=pytest.mark.slow),
    ],
)
def test_two_processes_give_the_one_process_result(backend, everything, recipe, online, tmp_path, monkeypatch):
    # The last round has fewer rows than there are ranks, and the budget gives the ranks unequal numbers of passes.
    recipe["data"] |= {
        "train": tiny.write_rows(tmp_path / "nine.jsonl", tiny.pairs(9)),
        "eval": tiny.write_rows(tmp_path / "five.jsonl", tiny.pairs(5)),
    }
    recipe["train"] |= {"micro_batch_tokens": 70, "save_steps": 1, "weight_decay": 0.1, "max_grad_norm": 0.5}
    base = tiny.save_model(tmp_path / "base", template=None, tie_word_embeddings=True)
    alignkit.train(recipe, {"method": "sft", "output_dir": "start"})
    alignkit.train(recipe, {"method": "reward_model", "output_dir": "rm"})
    cases = dict(every_method(online["reward"]))
    measured = {"metrics": ["seq_rep_1", "perplexity", "kl"], "decoder": cases["ppo"]["decoder"]}
    cases["unlikelihood"]["eval"] = measured
    cases["kto"]["train.activation_checkpointing"] = True
    cases["reward_model"]["model.name"] = "start"
    pages.write_examples(tmp_path)
    cases |= {
        "own": {"method": "exponential.py:Exponential"},
        "continued": {"model.name": "start"},
        "merged": {"model.name": "start", "model.lora": None},
        "full": {"model.name": base, "model.lora": None, "model.chat_template": tiny.TEMPLATE},
        "critic": cases["ppo"] | {"method": {"name": "ppo", "value_model": "rm"}, "reward": [online["reward"], "rm"]},
        "new_tokens": {"method": "sft", "model.name": base, "model.chat_template": tiny.TEMPLATE},
    }
    if backend in ("zero1", "zero2"):  # what differs from method to method is the same there as under the others
        cases = {name: cases[name] for name in CORE}
    else:
        cases |= {
            name: runs.small_gan(name, online["reward"]) for name in ("selfgan", "seqgan", "fm_gan", "reward_gan")
        }
        cases |= {name: runs.small_diffusion(name) | {"data.max_length": 32} for name in ("mdlm", "genie", "tess")}
        bert, texts = (
            tiny.save_encoder(tmp_path / "bert"),
            [{"text": row["rejected"]} for row in tiny.pairs(9, chat=False)],
        )
        alignkit.index(texts, {"encoder": bert, "passage_tokens": 8}, out="index")
        answering = {"metrics": "exact_match", "decoder": {"max_new_tokens": 3}}
        cases["rag"] = {"method": {"name": "rag", "index": "index", "num_passages": 2}, "eval": answering}
        cases["npm"] = {"method": {"name": "npm", "sequence_tokens": 8}, "model.name": bert}
        cases["npm"] |= dict.fromkeys(("data.train", "data.eval"), tiny.write_rows("texts.jsonl", texts))
        cases["discriminator"] = {
            "method": {"name": "discriminator", "generator": "start"},
            "decoder.max_new_tokens": 4,
        }
    if backend == "zero3" and not everything:  # each case takes ten seconds there
        cases = {name: cases[name] for name in (*CORE, "selfgan", "seqgan", "fm_gan", "mdlm", "genie", "tess")}
    for name, overrides in cases.items():
        alignkit.train(recipe, overrides | {"output_dir": f"one/{name}"})
    with runs.stopped_after(2):
        alignkit.train(recipe, ["output_dir=two/from_one"])

    jobs = [{"overrides": overrides | {"output_dir": f"two/{name}"}} for name, overrides in cases.items()]
    jobs += [{"overrides": {"output_dir": "two/from_one"}}, {"overrides": {"output_dir": "two/to_one"}, "stop": 3}]
    jobs += [{"overrides": cases["grpo"] | {"output_dir": "two/short"}, "short_of_memory": backend == "zero3"}]
    jobs += [{"overrides": {"output_dir": "two/again"}, "stop": stop} for stop in (2, None)]
    Path("jobs.json").write_text(json.dumps([job | {"recipe": recipe} for job in jobs]))
    monkeypatch.setenv("ALIGNKIT_CACHE", str(tmp_path / "cold"))
    config = CONFIGS / "ddp.yaml" if backend == "ddp" else strict_zero(int(backend[-1]))
    launch(config, "-m", "tests.launched", "jobs.json")

    for name, same in ({name: name for name in cases} | {"from_one": "dpo", "again": "dpo", "short": "grpo"}).items():
        summary, expected = runs.summary(f"two/{name}"), runs.summary(f"one/{same}")
        assert (summary["backend"], summary["world_size"]) == (backend, 2)
        runs.assert_same_run(f"two/{name}", f"one/{same}", all_learn=name not in ("rag", "npm"))
        assert flatten(summary["eval"]) == pytest.approx(flatten(expected["eval"]), abs=1e-3, rel=1e-6)
    alignkit.train("two/to_one")
    runs.assert_same_run("two/to_one", "one/dpo")
    assert Path("tokenised_by.txt").read_text().split() == ["0"] * len(list(Path("cold/data").glob("*/")))
    whole = {line.split()[0] for line in Path("loaded.txt").read_text().splitlines() if line.endswith("whole")}
    # On a CPU, PEFT cannot read a sharded embedding's rows. A discriminator is never sharded.
    assert backend != "zero3" or whole == {f"two/{name}" for name in cases if name in ("new_tokens", *runs.GANS)}


@pytest.mark.parametrize(
    "backend", ["zero1", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "zero3_offload"))]
)
def test_bfloat16_and_quantised_weights_follow_the_one_process_run(backend, recipe, online):
    recipe["train"] |= {"micro_batch_tokens": 70, "save_steps": 1}
    half = {"model.dtype": "bfloat16"}
    cases = {"lora": half, "whole": half | {"method": "sft", "model.lora": None}}
    cases |= {} if backend == "zero3_offload" else {"nf4": {"model.quantization": "nf4"}}
    ppo = {key: online[key] for key in ("method", "reward", "decoder")} | half | {"model.lora": None}
    jobs = [
        {"overrides": overrides | {"output_dir": f"two/{name}"}} for name, overrides in (cases | {"ppo": ppo}).items()
    ]
    jobs.insert(0, jobs[0] | {"stop": 2})
    Path("jobs.json").write_text(json.dumps([job | {"recipe": recipe} for job in jobs]))
    launch(CONFIGS / f"{backend}.yaml", "-m", "tests.launched", "jobs.json")
    for name, overrides in cases.items():
        alignkit.train(recipe, overrides | {"output_dir": f"one/{name}"})
        assert runs.summary(f"two/{name}")["backend"] == backend.removesuffix("_offload")
        for key in ("loss", "grad_norm"):
            one, two = ([line[key] for line in runs.metrics(f"{side}/{name}")] for side in ("one", "two"))
            assert two == pytest.approx(one, rel=0.1), (name, key)
    assert runs.metrics("two/ppo")[0]["objective/kl"] == pytest.approx(0, abs=0.05)


@pytest.mark.slow
def test_a_pipeline_runs_under_zero3(recipe, online):
    label = {"models": ["stage:sft", "stage:ppo"], "prompts": recipe["data"]["train"], "judge": "stage:rm"}
    stages = {
        "sft": {"method": "sft"},
        "rm": {"method": "reward_model"},
        "ppo": {"model": {"name": "stage:sft"}, "reward": "stage:rm"},
        "votes": {"label": label | {"decoder": online["decoder"]}},
    }
    Path("pipeline.yaml").write_text(yaml.safe_dump(online | {"stages": stages}, sort_keys=False))
    launch(strict_zero(3), "-m", "alignkit", "train", "pipeline.yaml")
    alignkit.train("pipeline.yaml", ["output_dir=one"])
    assert runs.summary("run/ppo")["backend"] == "zero3"
    runs.assert_same_run("run/ppo", "one/ppo", atol=3e-5)
    assert runs.summary("run/votes") == runs.summary("one/votes")
