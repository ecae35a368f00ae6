"""Whose a process is. Any process may have ended."""

import os


def user_name(pid: int) -> str:
    import psutil

    try:
        return str(psutil.Process(pid).username())
    except psutil.Error:
        return ""


def is_own(pid: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(pid).uids().effective == os.geteuid())
    except psutil.Error:
        return False
