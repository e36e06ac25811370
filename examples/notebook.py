# %% [markdown]
# # alignkit from a notebook
#
# This teaches a small chat model to put its verdict first. The model, the tokenizer, the loss, the rows and the
# stopping rule are all Python objects. Open the file as a notebook in VS Code or Jupytext, or run it with `python`.

# %%
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import alignkit
from alignkit.extend import Batch, Loss, PairwiseMethod, Run, Terms, Update, Updates, answers, pair_metrics, pairs

logging.basicConfig(format="%(message)s")
logging.getLogger("alignkit").setLevel(logging.INFO)

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path("recipes/demo")  # outside a checkout, `alignkit init recipes` writes this folder
MAX_STEPS = 18
MAX_NEW_TOKENS = 64
TARGET_LOSS = 1.0

# %% [markdown]
# ## The model and the tokenizer
#
# Load and change them as usual. Here the chat template gets a shorter default system prompt.

# %%
model = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
tokenizer.chat_template = tokenizer.chat_template.replace(" named SmolLM, trained by Hugging Face", "")

# %% [markdown]
# ## A method
#
# DPO with a hinge loss, plus the SFT loss on the chosen completion. `docs/extending.md` explains the parts.


# %%
class HingeWithSFT(PairwiseMethod):
    """A hinge loss on DPO's margin, and the negative log-likelihood of the chosen completions."""

    beta: float = 0.1

    def reference_batches(self, batch: Batch, run: Run) -> list[Batch]:
        return [batch]

    def updates(self, batch: Batch, run: Run) -> Updates:
        batch = batch.attach(answers, reference_logp=run.reference.logp(batch))
        yield Update(run.policy, batch, self.objective)

    def objective(self, model: Any, batch: Batch) -> Terms:
        scores = model.score(batch)
        reward = self.beta * (scores.logp - batch["reference_logp"])  # [completions]
        margin = batch.margins(reward)  # [pairs]
        return {
            "hinge": Loss((1 - margin).relu(), pairs),
            "nll": Loss(-scores.mean_logp[batch.winners], pairs),
            **pair_metrics(batch, reward, scores.logp),
        }


# %% [markdown]
# ## A stream of rows, and a callback
#
# A stream has no length, so the recipe needs `max_steps`. The callback sees each step's metrics, and ends the run by
# returning a reason.


# %%
def endless_rows() -> Iterator[dict[str, Any]]:
    """Yield the demo's preference pairs again and again."""
    while True:
        with (DATA / "train.jsonl").open(encoding="utf-8") as file:
            yield from map(json.loads, file)


history = []


def stop_at_target(step: int, metrics: dict[str, float]) -> str | None:
    """Note the loss, and stop once it is low enough."""
    history.append(metrics["loss"])
    return f"the loss is below {TARGET_LOSS}" if metrics["loss"] < TARGET_LOSS else None


# %% [markdown]
# ## Train
#
# If this cell is interrupted, running it again resumes from the last checkpoint.

# %%
recipe = {
    "data": {"train": IterableDataset.from_generator(endless_rows), "max_length": 256},
    "train": {"max_steps": MAX_STEPS, "global_batch_size": 8, "learning_rate": 5e-4, "save_steps": 5},
    "output_dir": "runs/notebook",
}
summary = alignkit.train(
    recipe, model=model, tokenizer=tokenizer, method=HingeWithSFT(beta=0.2), callbacks=[stop_at_target]
)
print(f"{summary['steps']} steps on {summary['base_model']}: {summary.get('stop_reason', 'max_steps was reached')}")
print("Loss:", " ".join(f"{loss:.2f}" for loss in history))

# %% [markdown]
# ## Before and after
#
# `model` is as it was. `alignkit.load` returns the trained one as a `PeftModel`.

# %%
trained, tokenizer = alignkit.load(summary["output_dir"], dtype="float32")

for question in ("Why do leaves change colour in autumn?", "Should I learn to touch type?"):
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    print(f"\n{question}")
    for name, generator in (("before", model), ("after", trained)):
        output = generator.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        completion = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        print(f"  {name}: {completion!r}")
