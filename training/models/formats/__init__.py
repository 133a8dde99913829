"""Other programs' model files. Each module turns one program's data into plans for Frugan's networks."""
