"""The decoder that every role runs, and its conversion from and to Hugging Face folders."""
