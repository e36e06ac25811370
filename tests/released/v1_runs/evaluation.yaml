data: pairs.jsonl
models:
  base: model
  tuned: finished/ppo_head
overrides:
  decoder:
    max_new_tokens: 4
  decoders:
  - greedy
  - name: sample
    top_k: 20
  - name: beam
    num_beams: 2
  metrics:
  - seq_rep_1
  - perplexity
  - kl
  - reward
  reward: rewards.py:checksum
  starting_model: model
