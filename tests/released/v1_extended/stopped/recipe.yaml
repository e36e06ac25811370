method:
  name: sft
  assistant_only_loss: true
  completion_only_loss: true
model:
  name: /released/model
  revision: null
  from_config: null
  dtype: float16
  quantization: null
  lora:
    r: 2
    lora_alpha: 32
    target_modules:
    - q_proj
    lora_dropout: 0.0
    use_rslora: false
    use_dora: false
    modules_to_save: null
  tokenizer: null
  chat_template: null
  add_tokens: []
  trust_remote_code: false
data:
  train:
  - path: /released/rows.jsonl
    name: null
    split: null
    revision: null
    data_files: null
    fraction: 1.0
    max_rows: null
    format: null
    rename: {}
    columns: {}
    where: null
    join: null
    vote_values: {}
    weight: 1.0
  eval:
  - path: /released/held_out.jsonl
    name: null
    split: null
    revision: null
    data_files: null
    fraction: 1.0
    max_rows: null
    format: null
    rename: {}
    columns: {}
    where: null
    join: null
    vote_values: {}
  max_length: 512
  long_prompts: drop
  max_dropped: 0.5
  chat_template_kwargs: {}
  allow_changed_tokens: false
  num_proc: null
decoder: null
reward: null
train:
  learning_rate: 0.005
  global_batch_size: 2
  micro_batch_tokens: auto
  num_train_epochs: 1.0
  max_steps: 5
  optim: adamw_torch
  weight_decay: 0.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 0.0001
  max_grad_norm: 1.0
  lr_scheduler_type: linear
  warmup_steps: 0.0
  activation_checkpointing: false
  packing: auto
  eval_steps: 1
  eval_on_start: false
  metric_for_best_model: null
  greater_is_better: null
  load_best_model_at_end: true
  early_stopping_patience: null
  save_steps: 1
  save_minutes: null
  save_total_limit: 1
  ddp_timeout: 600.0
  report_to: []
  seed: 0
eval:
  metrics: null
  verdict: true
  decoder:
    name: greedy
    max_new_tokens: 4
  prefix_tokens: 50
  reward: null
  judge: null
  coherence_model: sentence-transformers/all-MiniLM-L6-v2
  fluency_model: openai-community/gpt2
  mauve_model: openai-community/gpt2-large
output_dir: stopped
hub:
  repo_id: null
  private: true
  merged: false
  base_model: null
  license: null
