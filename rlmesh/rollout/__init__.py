"""Episodes: prompts, conversations, tools and judges."""
