"""Keeps an audited program from sending its results to an experiment tracker or to the Hugging Face Hub.

An audit runs the program many times, and each run would upload. Trackers are switched to local stores, reads still
reach the server, and any other change stops the audit. Read `guard.py` first; each library has its own module.
"""
