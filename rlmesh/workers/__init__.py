"""The processes that run users' rewards and tools."""
