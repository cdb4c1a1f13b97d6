"""What the real kernels did. Written by `benchmarks/forecast_check.py --adopt`."""

MACHINES: dict[str, str] = {
    "cpu": "an x86_64 CPU with 2 threads and torch 2.13.0+cpu",
}
OUTCOMES: dict[str, str] = {
    "cpu-index-copy": "varied",
    "cpu-index-put": "varied",
    "cpu-lstsq": "varied",
    "cpu-max-unpool": "varied",
    "cpu-put": "varied",
    "cpu-put-accumulate": "varied",
}
