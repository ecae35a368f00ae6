"""Prints the tokens of a vllm.LLM, and stays until its input ends. It takes no arguments."""

import json
import os
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, prompt, settings = json.loads(os.environ["TEST_JOB"])
    engine = LLM(model, enforce_eager=True, **settings)
    [answer] = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    print("\ntokens", list(answer.outputs[0].token_ids), flush=True)
    sys.stdin.read()
