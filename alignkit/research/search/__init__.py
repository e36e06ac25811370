"""Decoders that search for a completion under lexical or learnt constraints."""
