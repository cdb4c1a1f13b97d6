"""The GPUs that a forecast can be made for."""

from typing import NamedTuple


class Gpu(NamedTuple):
    """The properties of a GPU on which torch's choice of kernel depends."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int


# Where a GPU comes in several forms, this is the one with the most multiprocessors.
GPUS = {
    "v100": Gpu("V100", (7, 0), 80),
    "t4": Gpu("T4", (7, 5), 40),
    "a100": Gpu("A100", (8, 0), 108),
    "a10": Gpu("A10", (8, 6), 72),
    "a40": Gpu("A40", (8, 6), 84),
    "rtx3090": Gpu("RTX 3090", (8, 6), 82),
    "l4": Gpu("L4", (8, 9), 58),
    "l40s": Gpu("L40S", (8, 9), 142),
    "rtx4090": Gpu("RTX 4090", (8, 9), 128),
    "h100": Gpu("H100", (9, 0), 132),
    "h200": Gpu("H200", (9, 0), 132),
    "b200": Gpu("B200", (10, 0), 148),
    "rtx5090": Gpu("RTX 5090", (12, 0), 170),
}
# A forecast assumes this GPU where none is named or in use.
DEFAULT_GPU = GPUS["h100"]
# These are the values that the option `forecast` accepts.
FORECASTS = ("cuda", *(f"cuda:{name}" for name in GPUS))


def gpu_of_forecast(forecast: str) -> Gpu | None:
    """Return the GPU that one of `FORECASTS` names, or None for plain `cuda`."""
    _, _, name = forecast.partition(":")
    return GPUS.get(name)
