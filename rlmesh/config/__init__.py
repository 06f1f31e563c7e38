"""A run's settings: the dataclasses, their checks, their flags, and the config functions."""
