"""Finding the steps in a training loop, and timing them."""
