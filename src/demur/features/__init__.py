"""Running networks over images, and keeping and searching what they give."""
