"""Two steps and one sample for each family of methods, on the pretrained models that the docs name."""

import json
import math
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import alignkit
from alignkit.config.recipes import SHIPPED
from tests.models.test_tuned_paths import IS_X86, tuned_for
from tests.support import runs
from tests.support.tiny import assistant, user

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
DISTILBERT = "distilbert/distilbert-base-uncased"
BERT = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

LN_2 = math.log(2)
SHORT = {"max_new_tokens": 6}


def shipped_rows(name, count):
    with (SHIPPED / name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in islice(file, count)]


REVIEWS = shipped_rows("reviews/train.jsonl", 2)
CHATS = [
    {"prompt": [user("Name a colour.")], "chosen": [assistant("Blue.")], "rejected": [assistant("A small dog.")]},
    {"prompt": [user("What is 2 + 2?")], "chosen": [assistant("It is 4.")], "rejected": [assistant("Five.")]},
]


def train(method, model, rows, **sections):
    """Takes two steps, each on all the rows, and returns their metrics. The run is in the folder `run`."""
    recipe = {
        "method": method,
        "model": {"name": model},
        "data": {"train": {"path": rows}, "max_length": 64},
        "train": {"global_batch_size": len(rows), "max_steps": 2},
        "output_dir": "run",
    }
    alignkit.train(recipe, sections)

    steps = runs.metrics("run")
    assert [step["step"] for step in steps] == [1, 2]
    for step in steps:
        assert math.isfinite(step["loss"])
        assert math.isfinite(step["grad_norm"])

    weights = runs.weights("run")
    assert all(tensor.isfinite().all() for tensor in weights.values())
    # LoRA's B starts at zero, so any other value was learnt.
    moved = [tensor.any() for name, tensor in weights.items() if "lora_B" in name and "discriminator/" not in name]
    assert any(moved)
    return steps


def sample(row, **decoder):
    """The trained model's output for one row. Its completion is not empty."""
    (output,) = alignkit.generate("run", [row], {"decoder": SHORT | decoder})
    completion = output["completion"]
    if isinstance(completion, list):
        completion = completion[0]["content"]
    assert completion.strip()
    return output


def chat_loss_in_transformers():
    """The chat model's mean cross-entropy on the chosen completions, each to the end of its rendered turn."""
    tokenizer = AutoTokenizer.from_pretrained(CHAT)
    model = AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    losses = []
    for row in CHATS:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        completion = tokenizer(row["chosen"][0]["content"] + "<|im_end|>\n")["input_ids"]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        losses.append(F.cross_entropy(logits, torch.tensor(completion), reduction="none"))
    return torch.cat(losses).mean().item()


def test_sft_starts_at_the_loss_that_transformers_gives():
    first, second = train("sft", CHAT, CHATS)
    assert first["loss"] == pytest.approx(chat_loss_in_transformers(), abs=1e-3)
    assert second["loss"] < first["loss"]
    sample({"prompt": [user("Name a fruit.")]})


@pytest.mark.parametrize(("model", "rows"), [(CHAT, CHATS), (GPT2, REVIEWS)], ids=["chat", "distilgpt2"])
def test_dpo_starts_at_ln_2(model, rows):
    first, second = train("dpo", model, rows)
    assert first["loss"] == pytest.approx(LN_2, abs=1e-4)
    assert second["loss"] < LN_2 - 1e-3
    sample({"prompt": rows[0]["prompt"]})


@pytest.mark.parametrize("model", [GPT2, DISTILBERT, SENTIMENT])
def test_a_reward_model_learns_and_its_scores_give_its_loss(model):
    first, second = train("reward_model", model, REVIEWS, **{"data.eval.path": REVIEWS})
    assert second["loss"] < first["loss"]
    scores = torch.tensor([row["scores"] for row in alignkit.score("run", REVIEWS)])
    loss = -F.logsigmoid(scores[:, 0] - scores[:, 1]).mean()
    assert runs.summary("run")["eval"]["loss"] == pytest.approx(loss.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("method", "model", "rows"),
    [
        ({"name": "ppo"}, GPT2, REVIEWS),
        ({"name": "rloo"}, GPT2, REVIEWS),
        ({"name": "grpo", "num_generations": 2, "beta": 0.04}, CHAT, CHATS),
    ],
    ids=["ppo", "rloo", "grpo"],
)
def test_rl_with_a_sentiment_classifier_starts_at_a_kl_of_0(method, model, rows):
    first, second = train(method, model, rows, decoder=SHORT, reward={"source": SENTIMENT, "label": "POSITIVE"})
    assert first["objective/kl"] == pytest.approx(0, abs=1e-3)
    assert second["objective/kl"] != 0
    sample({"prompt": rows[0]["prompt"]})
    if model == GPT2:
        rollout = runs.samples("run")[0]
        inputs = AutoTokenizer.from_pretrained(SENTIMENT)(
            rollout["prompt"] + rollout["completion"], return_tensors="pt"
        )
        with torch.no_grad():
            _, positive = AutoModelForSequenceClassification.from_pretrained(SENTIMENT)(**inputs).logits[0]
        assert rollout["reward"] == pytest.approx(positive.item(), abs=1e-3)


def test_unlikelihood_adds_a_penalty_to_the_cross_entropy():
    first, second = train("unlikelihood", CHAT, CHATS)
    assert first["loss"] > chat_loss_in_transformers()
    assert second["loss"] < first["loss"]
    sample({"prompt": [user("Name a fruit.")]})


def test_sequence_unlikelihood_lowers_the_probability_of_a_loop():
    rows = [{"prompt": "la la la la la la la la la la la la"}]
    first, second = train("sequence_unlikelihood", GPT2, rows, decoder={"max_new_tokens": 12})
    assert 0 < second["loss"] < first["loss"]
    sample({"prompt": "The film was"})


@pytest.mark.parametrize(
    "method",
    [{"name": "seqgan", "num_rollouts": 2, "discriminator": DISTILBERT}, {"name": "gumbel_gan"}],
    ids=["seqgan", "gumbel_gan"],
)
def test_a_gan_trains_both_models_and_peft_loads_the_generator(method):
    train(method, GPT2, REVIEWS, decoder={"max_new_tokens": 4})
    discriminator = {name: tensor for name, tensor in runs.weights("run").items() if "discriminator/" in name}
    assert any(tensor.any() for name, tensor in discriminator.items() if "lora_B" in name)

    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    inputs = tokenizer("The film was", return_tensors="pt")
    generated = AutoPeftModelForCausalLM.from_pretrained("run/adapter").generate(**inputs, **SHORT)
    assert "The film was" + sample({"prompt": "The film was"})["completion"] == tokenizer.decode(generated[0])


@pytest.fixture
def amd_choices():
    """On any x86 CPU, multiply as on AMD's, where the most products go through oneDNN."""
    with tuned_for("amd_avx512") if IS_X86 else nullcontext():
        yield


@pytest.mark.parametrize("model", [GPT2, DISTILBERT, BERT, ROBERTA])
def test_masked_diffusion(model, amd_choices):
    steps = train("mdlm", model, REVIEWS, **{"data.max_length": 32})
    assert all(step["loss"] > 0 for step in steps)
    sample({"prompt": "The film was"}, num_steps=3)


def test_rag_retrieves_the_passage_on_the_island_in_the_question():
    passages = shipped_rows("islands/passages.jsonl", 4)
    alignkit.index(passages, {"encoder": EMBEDDER}, out="index")
    method = {"name": "rag", "index": "index", "num_passages": 2}
    first, second = train(method, GPT2, shipped_rows("islands/train.jsonl", 2), **{"data.max_length": 128})
    assert second["loss"] < first["loss"]
    output = sample({"prompt": "Question: What does Arnsay sell?\nAnswer:"}, name="rag", index="index")
    assert output["sources"][0]["text"] == passages[0]["text"]


@pytest.mark.parametrize("model", [DISTILBERT, ROBERTA])
def test_npm_fills_a_gap_with_words_of_the_corpus(model):
    passages = shipped_rows("islands/passages.jsonl", 4)
    steps = train({"name": "npm", "sequence_tokens": 32}, model, passages)
    assert all(step["gaps"] > 0 for step in steps)
    alignkit.index(passages, {"encoder": Path("run"), "unit": "token"}, out="index")
    gap = {"prompt": "Arnsay is a small island that lives by selling ", "suffix": "."}
    output = sample(gap, name="npm", index="index")
    assert any(output["completion"].strip() in passage["text"] for passage in passages)
