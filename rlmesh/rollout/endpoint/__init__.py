"""OpenAI's API for the policy, through which an existing agent plays an episode."""
