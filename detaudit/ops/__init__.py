"""What is known of each op. Nothing here imports torch."""
