"""How far a model can be trusted, from known images alone."""
