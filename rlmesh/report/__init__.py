"""Report a run: its metrics, its progress in the terminal, its HTML page and the sinks."""
