"""One iteration: the trainer, its phases, and their compilation."""
