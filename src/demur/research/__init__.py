"""The papers' tables and figures, declared as data in `declared/`, and what runs them."""
