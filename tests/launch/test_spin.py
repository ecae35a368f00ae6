"""What --spin and its variable give to a worker. tests/preloads/test_crowding.py has their effects."""

import os
import sys

import pytest
from support.running import BY_A_SHELL, ompplace, run

from ompplace import Error, OMPProcessManager, _protocol

ASK_AS_OPENBLAS = """
import ctypes, os
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
print(getenv(b"OPENBLAS_THREAD_TIMEOUT"), os.environ.get("OMP_WAIT_POLICY"))
"""


@pytest.mark.parametrize(
    ("options", "env", "expected"),
    [
        ((), {}, f"b'{_protocol.OPENBLAS_SHORT_TIMEOUT}' None"),
        (("--bind", "none", "--spin", "auto"), {}, f"b'{_protocol.OPENBLAS_SHORT_TIMEOUT}' None"),
        ((), {"OPENBLAS_THREAD_TIMEOUT": 27}, "b'27' None"),
        (("--spin", "always"), {}, "None None"),
        ((), {"OMPPLACE_SPIN": " Always "}, "None None"),
        (("--spin", "never"), {"OMPPLACE_SPIN": "always"}, "b'4' passive"),
        (("--spin", "never"), {"OPENBLAS_THREAD_TIMEOUT": 27, "OMP_WAIT_POLICY": "active"}, "b'27' active"),
        (("--spin", "never"), {"KMP_BLOCKTIME": 0}, "b'4' passive"),
    ],
    ids=str,
)
def test_what_libraries_are_told(options, env, expected):
    done = ompplace("run", *options, "--", *BY_A_SHELL, sys.executable, "-c", ASK_AS_OPENBLAS, env=env)
    assert done.stdout == f"{expected}\n"


def test_numpys_openblas_takes_the_timeout():
    code = """
import ctypes, numpy, threadpoolctl
for pool in threadpoolctl.threadpool_info():
    library = ctypes.CDLL(pool["filepath"])
    for name in ("openblas_thread_timeout", "scipy_openblas_thread_timeout64_"):
        if hasattr(library, name):
            print(getattr(library, name)())
"""
    if not (output := ompplace("run", "--", sys.executable, "-c", code).stdout):
        pytest.skip("needs a numpy whose OpenBLAS tells its timeout")
    assert output == f"{_protocol.OPENBLAS_SHORT_TIMEOUT}\n"


@pytest.mark.parametrize("spin", ["auto", "never"])
def test_it_says_that_the_users_variable_stands(spin):
    done = ompplace("run", "--spin", spin, "--", "printenv", "GOMP_SPINCOUNT", env={"GOMP_SPINCOUNT": 7})
    assert done.stdout == "7\n" and "your GOMP_SPINCOUNT stands" in done.stderr
    assert not ompplace("run", "--", "true", env={"GOMP_SPINCOUNT": 7}).stderr


def test_a_variable_that_agrees_gets_no_warning():
    assert not ompplace("run", "--spin", "never", "--", "true", env={"OMP_WAIT_POLICY": "PASSIVE"}).stderr


def test_place_says_that_it_is_too_late():
    done = run(sys.executable, "-c", "import ompplace; ompplace.place(spin='never')")
    assert "spin='never' comes too late" in done.stderr


def test_a_wrong_value_is_refused_by_name():
    refused = ompplace("run", "--", "true", env={"OMPPLACE_SPIN": "sometimes"}, status=None)
    assert refused.returncode and all(
        word in refused.stderr for word in ("OMPPLACE_SPIN", "sometimes", "never")
    )
    with pytest.raises(Error, match="sometimes"):
        OMPProcessManager(spin="sometimes")


def test_the_keyword():
    assert "OMP_WAIT_POLICY" not in os.environ
    assert OMPProcessManager(spin="never").env(0, ["true"])["OMP_WAIT_POLICY"] == "passive"


def test_a_launch_inside_a_launch_chooses_afresh():
    inner = [
        sys.executable,
        "-m",
        "ompplace",
        "run",
        "--spin",
        "auto",
        "--",
        sys.executable,
        "-c",
        ASK_AS_OPENBLAS,
    ]
    done = ompplace("run", "--spin", "never", "--", *inner)
    assert (done.stdout, done.stderr) == (f"b'{_protocol.OPENBLAS_SHORT_TIMEOUT}' None\n", "")
