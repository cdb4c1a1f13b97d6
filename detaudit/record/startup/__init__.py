"""Holds sitecustomize.py and nothing else, since this folder goes on the PYTHONPATH of an audited program."""
