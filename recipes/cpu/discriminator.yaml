# An SFT warm-up, and a discriminator of its completions against the rows' own. The GAN recipes add a stage to this one.
model:
  name: distilbert/distilgpt2
data:
  train: ../reviews/train.jsonl
  eval: {path: ../reviews/test.jsonl, max_rows: 32}
  max_length: 64
stages:
  sft:
    method: sft
    train: {learning_rate: 1e-3}
  discriminator:
    method: {name: discriminator, generator: "stage:sft"}
    model: {name: "stage:sft"}
    decoder: {max_new_tokens: 24}
