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
  name: ppo
  adap_kl_ctrl: true
  horizon: 50
  value_model: reward_model
reward: reward_model
decoder:
  max_new_tokens: 4
