"""Writes a llama model with random weights and a vocabulary of bytes: tiny_model.py FILE"""

import sys

import gguf
import numpy

WIDTH = 64
tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
model = gguf.GGUFWriter(sys.argv[1], "llama")
model.add_context_length(256)
model.add_embedding_length(WIDTH)
model.add_block_count(1)
model.add_feed_forward_length(WIDTH)
model.add_head_count(2)
model.add_layer_norm_rms_eps(1e-5)
model.add_tokenizer_model("llama")
model.add_token_list(tokens)
kinds = gguf.TokenType
model.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])

random = numpy.random.default_rng(0)
matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
shapes = {f"blk.0.{name}": (WIDTH, WIDTH) for name in matrices}
shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (WIDTH,))
shapes["token_embd"] = (len(tokens), WIDTH)
weights = {name: random.standard_normal(shape, "f4") for name, shape in shapes.items()}
# Only printable bytes can win, since the server refuses an answer that is not UTF-8.
weights["output"] = numpy.zeros((len(tokens), WIDTH), "f4")
weights["output"][3 + 97 : 3 + 123] = 100 * random.standard_normal((26, WIDTH), "f4")
for name, values in weights.items():
    model.add_tensor(f"{name}.weight", values)
model.write_header_to_file()
model.write_kv_data_to_file()
model.write_tensors_to_file()
