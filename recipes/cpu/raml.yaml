# RAML on a 135M model and edited copies of the demo pairs' chosen completions.
extends: sft.yaml
method:
  name: raml
  temperature: 0.7
  num_samples: 2
