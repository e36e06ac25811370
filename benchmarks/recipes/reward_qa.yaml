# Crowd workers' comparisons of long-form completions. Give data.train and data.eval.
method: reward_model
model:
  name: distilbert/distilgpt2
  chat_template: "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
data:
  train: pairs_train.jsonl
  eval: pairs_test.jsonl
  max_length: 384
train: {global_batch_size: 32}
