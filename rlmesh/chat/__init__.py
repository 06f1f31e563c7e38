"""Chat formats: messages to token ids, and sampled ids back to a message."""
