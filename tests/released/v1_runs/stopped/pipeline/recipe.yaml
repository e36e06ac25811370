output_dir: stopped/pipeline
model:
  name: /released/model
  lora:
    r: 2
    target_modules:
    - q_proj
    - v_proj
data:
  train: /released/pairs.jsonl
train:
  global_batch_size: 2
  max_steps: 4
  learning_rate: 0.005
  adam_epsilon: 0.001
  save_steps: 2
  save_total_limit: 1
stages:
  sft:
    method: sft
    train:
      max_steps: 2
  rm:
    method: reward_model
    train:
      max_steps: 2
  ppo:
    method:
      name: ppo
      adap_kl_ctrl: true
      horizon: 50
    model:
      name: stage:sft
    reward: stage:rm
    decoder:
      max_new_tokens: 4
