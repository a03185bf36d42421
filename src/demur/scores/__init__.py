"""Out-of-distribution detectors. A higher score always means more unknown."""
