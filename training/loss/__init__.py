"""Training objectives. Each declares its phases; the step knows no more about it."""
