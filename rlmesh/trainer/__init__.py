"""The trainer and the reference: log-probs of sampled tokens, gradients and the optimizer."""
