"""Chat formats: messages to tokens and back. Only `load_format` imports transformers or renderers."""
