"""What the recorder knows of an accelerator: its streams, the waits between them, and graph capture."""
