# D3PM with masks, on an 82M causal model. For uniform noise, start from cpu/multinomial_diffusion.
extends: mdlm.yaml
method: d3pm
