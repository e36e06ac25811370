model:
  name: model
  lora:
    r: 2
    target_modules:
    - q_proj
    - v_proj
data:
  train: pairs.jsonl
train:
  global_batch_size: 2
  max_steps: 4
  learning_rate: 0.005
  adam_epsilon: 0.001
  save_steps: 2
  save_total_limit: 1
method:
  discriminator_learning_rate: 0.005
  name: seqgan
  num_rollouts: 2
decoder:
  max_new_tokens: 4
