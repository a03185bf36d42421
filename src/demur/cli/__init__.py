"""Argument parsing and printing only. Each command imports its work when it runs."""
