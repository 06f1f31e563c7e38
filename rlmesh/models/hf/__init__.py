"""Hugging Face folders: weights, tokenizers and the export."""
