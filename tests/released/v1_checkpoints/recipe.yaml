method: dpo
model:
  name: first
  lora:
    r: 2
    target_modules:
    - q_proj
    - v_proj
data:
  train: pairs.jsonl
train:
  global_batch_size: 2
  max_steps: 2
  save_steps: 1
  learning_rate: 0.005
  adam_epsilon: 0.001
output_dir: stopped
