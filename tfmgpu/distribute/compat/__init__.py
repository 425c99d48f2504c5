"""Every private name of Keras and TensorFlow that the strategies call, override or hook.

tests/distribute/test_compat.py fails when a release moves one.
"""
