"""An interactive bash on a real pseudo-terminal."""

import os
import pty
import re
import select
import subprocess
import time

from support.running import PATIENCE, kill_tree

CTRL_C, CTRL_Z = "\x03", "\x1a"
PROMPT = "<prompt>"


class Shell:
    def __init__(self, folder):
        self.terminal, side = pty.openpty()
        self.unread = ""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noediting", "-b", "-i"],
            stdin=side,
            stdout=side,
            stderr=side,
            cwd=folder,
            env={**os.environ, "PS1": PROMPT, "TERM": "dumb", "HISTFILE": os.devnull, "LC_ALL": "C"},
        )
        os.close(side)
        self.expect(PROMPT)
        self.run("stty -echo")

    def type(self, text):
        os.write(self.terminal, text.encode())

    def expect(self, pattern):
        """All that is shown up to the end of the first match."""
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(pattern, self.unread)):
            left = max(0, deadline - time.monotonic())
            assert select.select([self.terminal], [], [], left)[0], f"no {pattern!r} in {self.unread!r}"
            self.unread += os.read(self.terminal, 4096).decode(errors="replace")
        shown, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return shown

    def run(self, line):
        self.type(f"{line}\n")
        return self.expect(PROMPT).removesuffix(PROMPT).strip()

    def close(self):
        kill_tree(self.process)
        os.close(self.terminal)
