"""Tells a preloaded runtime by addresses alone. A live test meets each layout only by chance."""

from types import SimpleNamespace

import pytest

from ompplace._check.mapped import _loaded_first

LAYOUTS = {
    "libc below the preload": """
        1d4000 libgomp.so.1  81f000 libc.so.6  a00000 libpython3.so  1000000 libiomp5.so
        14a6000 ld-linux.so.2
    """,
    "libc in the gap above it": """
        5cf000 libgomp.so.1  c00000 libpython3.so  1200000 libiomp5.so  169c000 libdl.so.2  16a6000 libc.so.6
        189e000 ld-linux.so.2
    """,
    "no preload": """
        200000 libiomp5.so  9cf000 libgomp.so.1  ac9000 LC_CTYPE  16a6000 libc.so.6  189e000 ld-linux.so.2
    """,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_preload_is_told_by_its_address(name):
    words = LAYOUTS[name].split()
    files = {f"/lib/{file}": f"{start}-" for start, file in zip(words[::2], words[1::2], strict=True)}
    copies = [SimpleNamespace(path=path) for path in files if "omp" in path]
    early = [copy.path for copy in _loaded_first(copies, files)]
    assert early == ([] if name == "no preload" else ["/lib/libiomp5.so"])
