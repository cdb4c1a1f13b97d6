"""Goes on the PYTHONPATH of an audited program, so it holds nothing but sitecustomize.py."""
