"""Load weights and tokenizers from Hugging Face folders, and export to them."""
