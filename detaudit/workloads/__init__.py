"""What is run: models with their inputs and loops, and whole programs."""
