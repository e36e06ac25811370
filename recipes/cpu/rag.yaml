# RAG teaches an 82M model to answer from retrieved passages. First build the index:
#   alignkit init recipes && alignkit index recipes/islands/passages.jsonl --out runs/islands_index
method:
  name: rag
  index: runs/islands_index
  num_passages: 2
model:
  name: distilbert/distilgpt2
data:
  train: ../islands/train.jsonl
  eval: ../islands/test.jsonl
train:
  learning_rate: 1e-3
  global_batch_size: 8
  num_train_epochs: 2
eval:
  metrics: [exact_match]
  decoder: {max_new_tokens: 4}
