"""A real vLLM server on loopback, with a small model. The benchmark uses it too."""

import http.client
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil

MODEL = "distilbert/distilgpt2"
PROMPT = "The quickest way to learn a language is"
SETTINGS = {
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 4,
    "dtype": "bfloat16",
    "kv_cache_memory_bytes": 200_000_000,
}
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
PATIENCE = 900


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Tree:
    """A command in the venv, with its output in a file."""

    def __init__(self, venv, log, words, env=None):
        self.log = Path(log)
        variables = {**os.environ, **VARIABLES, "PATH": f"{venv}/bin:{os.environ['PATH']}", **(env or {})}
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [str(word) for word in words],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self.log.parent,
            )

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-6000:]
            time.sleep(0.5)

    def members(self, name=""):
        root = psutil.Process(self.process.pid)
        return sorted(
            (each for each in [root, *root.children(recursive=True)] if name in each.name()),
            key=lambda each: each.cmdline(),
        )

    def stop(self):
        if self.process.poll() is None:
            members = self.members()
            self.process.send_signal(signal.SIGTERM)
            for member in psutil.wait_procs(members, timeout=20)[1]:
                member.kill()
        self.process.stdin.close()
        self.process.wait()


class Server(Tree):
    def __init__(self, venv, log, prefix=(), options=("--enforce-eager",), env=None, settings=SETTINGS):
        self.port = free_port()
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        command = ["vllm", "serve", MODEL, "--host", "127.0.0.1", "--port", self.port, *flags, *options]
        super().__init__(venv, log, [*prefix, *command], env)

    def request(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE if body else 2)
        text = body and json.dumps(body)
        connection.request("POST" if body else "GET", path, text, {"Content-Type": "application/json"})
        return connection.getresponse()

    def is_ready(self):
        try:
            with self.request("/health") as response:
                return response.status == 200
        except (OSError, http.client.HTTPException):
            return False

    def complete(self, prompt=PROMPT, tokens=12, **more):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, **more}
        return self.request("/v1/completions", body)

    def tokens(self):
        self.wait_until(self.is_ready)
        with self.complete(return_token_ids=True) as response:
            return json.load(response)["choices"][0]["token_ids"]
