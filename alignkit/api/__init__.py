"""The functions behind the commands, one subpackage for each subject. `alignkit/__init__.py` exports them."""
