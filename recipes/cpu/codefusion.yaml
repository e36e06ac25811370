# CodeFusion from docstrings to short functions. Write the rows first: python examples/python_rows.py runs/python.jsonl
data:
  train: runs/python.jsonl
  max_length: 64
train: {global_batch_size: 16, max_steps: 300, learning_rate: 3e-3, warmup_steps: 30}
stages:
  pretraining:
    method: {name: codefusion, latent_size: 16, num_layers: 2, num_decoder_layers: 1, pretraining: true}
    model:
      name: distilbert/distilgpt2
      from_config: {hidden_size: 128, num_hidden_layers: 2, num_attention_heads: 4, vocab_size: 2000}
      lora: null
  codefusion:
    method: {name: codefusion, latent_size: 16, num_layers: 2, num_decoder_layers: 1}
    model: {name: "stage:pretraining", lora: null}
