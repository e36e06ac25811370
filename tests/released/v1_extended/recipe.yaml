data:
  eval: held_out.jsonl
  train: rows.jsonl
eval:
  decoder:
    max_new_tokens: 4
method:
  name: sft
model:
  dtype: float16
  lora:
    r: 2
    target_modules:
    - q_proj
  name: model
output_dir: stopped
train:
  adam_epsilon: 0.0001
  eval_steps: 1
  global_batch_size: 2
  learning_rate: 0.005
  load_best_model_at_end: true
  max_steps: 2
  save_steps: 1
  save_total_limit: 1
