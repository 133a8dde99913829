"""`generate.py`, under the name that it has in stylegan3 and Projected GAN."""

from generate import main

if __name__ == "__main__":
    main()
