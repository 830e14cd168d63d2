"""Loads quantised checkpoints as packed weights, and saves packed models for other tools.

quantizer.py, stored_layers.py and saver.py import transformers, so they are imported when needed.
"""
