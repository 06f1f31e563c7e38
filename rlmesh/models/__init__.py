"""One decoder for every role, and its way from and to Hugging Face folders."""
