"""Keeps an audited program from sending its results to a tracker or to the Hugging Face Hub."""
