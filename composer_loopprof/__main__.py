import sys

if __name__ == "__main__":
    # `python -m` puts the working directory first, where a project's files would hide our libraries.
    sys.path.append(sys.path.pop(0))
    from .cli.main import main

    raise SystemExit(main())
