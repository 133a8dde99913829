"""From the command line to a checked plan. None of it imports torch, so a dry run is instant."""
