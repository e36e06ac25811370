"""Objects that are passed in Python, in two processes. Each process runs this file as its script."""

import os

import peft
import pytest
import torch
import transformers
from datasets import Dataset

import alignkit
from alignkit.extend import Loss, PairwiseMethod, Update, answers, pairs
from tests.support import launching, runs, tiny


class Hinge(PairwiseMethod):
    beta: float = 0.1

    def reference_batches(self, batch, run):
        return [batch]

    def updates(self, batch, run):
        yield Update(run.policy, batch.attach(answers, reference_logp=run.reference.logp(batch)), self.objective)

    def objective(self, model, batch):
        reward = self.beta * (model.score(batch).logp - batch["reference_logp"])
        return {"loss": Loss((1 - batch.margins(reward)).relu(), pairs)}


def random_model():
    """Every process has other weights, as in a script that sets no seed."""
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    settings = {"vocab_size": len(tiny.tokenizer()), "eos_token_id": [2, 4], "initializer_range": 0.2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings, **tiny.GROUPED))


def train_both(folder):
    recipe = {
        "model": {"dtype": "float32"},
        "data": {"train": Dataset.from_list(tiny.pairs(8))},
        "train": {"global_batch_size": 4, "learning_rate": 5e-3, "adam_epsilon": 1e-4},
    }
    objects = {"tokenizer": tiny.tokenizer(), "method": Hinge(beta=0.3)}
    alignkit.train(recipe, {"model.lora": None, "output_dir": f"{folder}/whole"}, model=random_model(), **objects)
    # The second model is created after a run, when DeepSpeed has already been set up.
    adapted = peft.get_peft_model(random_model(), peft.LoraConfig(r=4, init_lora_weights=False))
    alignkit.train(recipe, {"output_dir": f"{folder}/adapted"}, model=adapted, **objects)


@pytest.mark.distributed
@pytest.mark.parametrize("backend", [pytest.param("ddp", marks=pytest.mark.slow), "zero3"])
def test_two_processes_train_the_objects_of_the_first(backend):
    config = launching.strict_zero(3) if backend == "zero3" else launching.CONFIGS / "ddp.yaml"
    launching.launch(config, __file__)
    train_both("alone")
    for name in ("whole", "adapted"):
        summary = runs.summary(f"launched/{name}")
        assert (summary["world_size"], summary["backend"]) == (2, backend)
        runs.assert_same_run(f"launched/{name}", f"alone/{name}", atol=5e-5)


if __name__ == "__main__":
    from alignkit.evaluation import curves

    curves.draw_curves = lambda runs: None
    train_both("launched")
