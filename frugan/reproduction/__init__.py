"""The papers' tables as recipes: which runs they need, running those, and reporting the results."""
