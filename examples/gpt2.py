"""Generates text with GPT-2's published weights, in a short Flax model built on our LayerNorm.

Needs the `gpt2` extra. The first run downloads 550 MB from Hugging Face.
"""

import argparse
import logging
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from flax.typing import VariableDict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jax_layernorm as ln

REPOSITORY = "openai-community/gpt2"
VOCABULARY_SIZE = 50257
CONTEXT_LENGTH = 1024
WIDTH = 768
HEAD_COUNT = 12
LAYER_COUNT = 12

Norm = partial(ln.LayerNorm, epsilon=1e-5)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        packed = nn.Dense(3 * WIDTH, name="attn_c_attn")(Norm(name="ln_1")(x))
        query, key, value = jnp.split(packed.reshape(len(x), 3 * HEAD_COUNT, -1), 3, axis=1)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += nn.Dense(WIDTH, name="attn_c_proj")(attended.reshape(x.shape))
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="mlp_c_fc")(Norm(name="ln_2")(x)))
        return x + nn.Dense(WIDTH, name="mlp_c_proj")(hidden)


class GPT2(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words = nn.Embed(VOCABULARY_SIZE, WIDTH, name="wte")
        positions = nn.Embed(CONTEXT_LENGTH, WIDTH, name="wpe")
        x = words(tokens) + positions(jnp.arange(len(tokens)))
        for index in range(LAYER_COUNT):
            x = Block(name=f"h_{index}")(x)
        return words.attend(Norm(name="ln_f")(x))


def load_variables() -> VariableDict:
    """Renames the checkpoint: h.0.ln_1.weight becomes h_0/ln_1/scale, and so on."""
    params = {}
    for name, value in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        *path, leaf = name.split(".")
        if path[0] == "h":
            path = ["_".join(path[:2]), "_".join(path[2:])]
        if leaf == "weight":
            leaf = {"ln": "scale", "wt": "embedding", "wp": "embedding"}.get(path[-1][:2], "kernel")
        if path[-1] != "attn":  # The checkpoint stores a causal mask under that name.
            params[*path, leaf] = jnp.asarray(value)
    return {"params": unflatten_dict(params)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Layer normalization is a technique that")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("jax_layernorm").setLevel(logging.INFO)  # reports the back end on stderr

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    prompt = tokenizer.encode(arguments.prompt).ids
    if not 0 < len(prompt) <= len(prompt) + arguments.tokens <= CONTEXT_LENGTH:
        parser.error(f"give a prompt, and keep it and --tokens within {CONTEXT_LENGTH} tokens")

    # Attention is causal, so padding to the final length lets one compiled program do every step.
    tokens = np.pad(np.array(prompt, np.int32), (0, arguments.tokens))
    variables = load_variables()
    predict = jax.jit(GPT2().apply)
    for position in range(len(prompt), len(tokens)):
        tokens[position] = predict(variables, tokens)[position - 1].argmax()
    print(tokenizer.decode(tokens.tolist()))


if __name__ == "__main__":
    main()
