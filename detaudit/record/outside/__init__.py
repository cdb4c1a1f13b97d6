"""What a program prints, and what it takes from outside to label a run: the clock, gauges and made-up names."""
