data:
  train: rows.jsonl
method:
  name: sft
model:
  dtype: float32
  lora:
    r: 260
    target_modules:
    - layers.0.self_attn.q_proj
  name: model
output_dir: stopped
train:
  adam_epsilon: 0.0001
  global_batch_size: 2
  learning_rate: 0.005
  optim: adamw_bnb_8bit
  save_steps: 2
