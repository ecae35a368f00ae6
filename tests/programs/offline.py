"""Prints the tokens of a vllm.LLM, and stays until its input ends: offline.py MODEL PROMPT SETTINGS"""

import json
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, prompt, settings = sys.argv[1:]
    engine = LLM(model, enforce_eager=True, **json.loads(settings))
    [answer] = engine.generate(prompt, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    print("\ntokens", list(answer.outputs[0].token_ids), flush=True)
    sys.stdin.read()
