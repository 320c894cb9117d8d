"""`python -m deg` is the `deg` command."""

from deg.commands import main

if __name__ == "__main__":
    main()
