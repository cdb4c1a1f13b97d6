"""A choice that an autotuner has cached is made anew in each run, and stays in the cache."""

import subprocess
import sys

import pytest
from preload import with_preloaded_program
from support import environment, script, write

PROGRAM = """
    from torch._inductor.codecache import PersistentCache

    class Kernel(str):
        def hash_key(self):
            return str(self)

    def measure(kernels):
        return {{kernel: {timing} for kernel in kernels}}

    timings = PersistentCache().lookup([Kernel("a"), Kernel("b")], "mm", "shapes", measure)
    print(sorted(timings.values()))
"""


@pytest.mark.long
@pytest.mark.parametrize(("timing", "status"), [("int.from_bytes(os.urandom(4), 'big')", 1), ("1.0", 0)])
def test_inductors_cached_timings_hide_nothing_and_are_kept(tmp_path, timing, status):
    cache = tmp_path.with_name(f"{tmp_path.name}-cache")
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    program = PROGRAM.format(timing=timing)
    plain = with_preloaded_program(environment(tmp_path, **variables), dynamo=True)
    subprocess.run([sys.executable, write(tmp_path, program)], env=plain, check=True)
    before = {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}
    assert any(b"shapes" in content for content in before.values())

    _, answer = script(tmp_path, program, flags=["--quick"], dynamo=True, **variables)
    assert answer.status == status, answer
    assert all(path.read_bytes() == content for path, content in before.items())
