"""Which devices each role gets and how much memory it needs, computed without starting any."""
