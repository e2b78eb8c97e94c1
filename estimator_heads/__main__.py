"""`python -m estimator_heads`, which is the `estimator-heads` command."""

from estimator_heads.command.main import main

if __name__ == "__main__":
    main()
