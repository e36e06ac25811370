# SimCTG on a 135M model and the demo pairs' chosen completions.
extends: sft.yaml
method:
  name: simctg
  margin: 0.5
