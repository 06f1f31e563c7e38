"""From a task's rows to prompts, and from samples back to episodes."""
