"""`python -m gpubus` is the `gpubus` command."""

from gpubus.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
