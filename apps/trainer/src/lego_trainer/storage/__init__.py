"""Writing the run folder. `review` reads it."""
