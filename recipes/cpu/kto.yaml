# KTO, with each pair read as one good and one bad completion, on a 135M model and the demo pairs.
method:
  name: kto
  beta: 0.1
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../demo/train.jsonl  # your own rows: data.train=FILE data.eval=FILE
  eval: ../demo/test.jsonl
  max_length: 384
train:
  learning_rate: 2e-4  # high, for so few steps
  global_batch_size: 8
