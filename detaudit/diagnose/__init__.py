"""From traces to findings: alignment, origins, causes and remedies."""
