# ARDM on an 82M causal model.
extends: mdlm.yaml
method: ardm
