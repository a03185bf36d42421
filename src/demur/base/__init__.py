"""What every layer shares: errors, options, files, progress."""
