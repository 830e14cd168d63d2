"""Loads quantised checkpoints as packed weights, and saves packed models for other tools.

transformers is optional, so the entry points, load.py and saving.py, import the modules that need
it only inside functions.
"""
