"""Locating and loading models, LoRA adapters, and the packed forward pass.

`locate.py` turns a name into a `ModelSource`, and `loading.py` turns that into a `Network`. A `ModelRunner` cuts a
batch into micro-batches for it. The network packs each into a prefix tree (`packing/`), and `head.py` turns its hidden
states into log-probabilities.
"""
