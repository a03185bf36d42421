"""The runner, and one detector a file. A higher score always means more unknown."""
