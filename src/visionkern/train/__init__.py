"""One training loop for every family's recipe, and the run that keeps its state in a folder."""
