"""Runs the command line for `python -m detaudit`."""

from detaudit.cli.main import main

main()
