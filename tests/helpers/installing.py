"""Lays out a library as `pip install --target` does."""

import base64
import hashlib


def install_into(target, files, name="lib"):
    """Write `files`, a text for each path, and the metadata that lists them. Returns the metadata's folder."""
    rows = []
    for path, text in files.items():
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        (target / path).write_text(text)
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        rows.append(f"{path},sha256={digest},{len(text)}\n")
    metadata = target / f"{name}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "RECORD").write_text("".join(rows) + f"{metadata.name}/RECORD,,\n")
    return metadata
