"""The inference engine: vLLM schedules the requests, and rlmesh's decoder computes them."""
