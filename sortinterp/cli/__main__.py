"""`python -m sortinterp.cli`, for where the `sortinterp` script is not on the path."""

from sortinterp.cli import main

if __name__ == "__main__":
    main()
