"""A language model's decode step as one CUDA graph, and generation on top of it.

``families`` and ``network`` describe a model, ``step`` computes it, and ``check`` holds the two
against each other. A ``Runner`` owns the cache and the graph, for ``Decoder`` and ``generate``.
transformers is imported only inside functions, since it is optional.
"""
