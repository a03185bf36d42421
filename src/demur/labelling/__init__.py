"""From unlabelled images to labels: what to show a person next, and keeping the answers."""
