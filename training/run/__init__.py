"""A run's folder: its files' names, its states and logs, and stopping."""
