"""The Model: its state, and the rule that it decides by."""
