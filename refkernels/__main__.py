"""`python -m refkernels`, which needs no installation."""

from refkernels.cli import app

if __name__ == "__main__":
    app(prog_name="refkernels")
