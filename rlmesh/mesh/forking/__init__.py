"""Start ranks by forking a server that has imported torch and vLLM already."""
