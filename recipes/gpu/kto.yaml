# KTO of a 7B chat model on completions labelled good or bad.
# A starting point that has not been run on a GPU. On a card of 24 GB or less, add model.quantization=nf4.
method:
  name: kto
  beta: 0.1
model:
  name: Qwen/Qwen2.5-7B-Instruct
  lora: {r: 32, lora_alpha: 64}
data:
  train: {path: trl-lib/kto-mix-14k, split: train}
  eval: {path: trl-lib/kto-mix-14k, split: test, max_rows: 500}
  max_length: 2048
train:
  learning_rate: 5e-6
  global_batch_size: 64
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  activation_checkpointing: true
  eval_steps: 100
