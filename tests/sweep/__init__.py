"""The accelerated model against the stock one, over all the code that the recorder trusts.

`test_architectures.py` takes each architecture of transformers, and `test_random_layers.py` takes
layers that no architecture has yet. Both use only the package's public names.
"""
