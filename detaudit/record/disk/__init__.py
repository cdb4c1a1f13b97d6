"""The part of following files that runs inside each Python process of a run. The rest is in `detaudit.disk`.

The auditor's `RunSettings` come in. Messages about files that are changed or looked for go back over a socket. Read
`watch.py` first.
"""
