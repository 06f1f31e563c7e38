"""Layouts and the memory plan, as plain arithmetic."""
