"""llama.cpp, given an exported control vector, computes what shapeprobe does with the same edit."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from conftest import build_tiny_model

import shapeprobe as sp

WIDTH, HEADS, LAYERS = 64, 2, 4
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def write_gguf(model, path):
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(40)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(model.config.intermediate_size)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring units together, and transformers the two halves of a head.
            weight = weight.reshape(HEADS, 2, -1, WIDTH).transpose(1, 2).reshape(WIDTH, WIDTH)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("layer", [1, 2, 3])
def test_llama_cpp_adds_a_control_vector_at_the_same_block(layer, tmp_path):
    if (program := shutil.which("llama-debug", path=os.environ.get("LLAMA_CPP_BIN"))) is None:
        pytest.skip("llama.cpp's llama-debug is not on the PATH or in LLAMA_CPP_BIN")
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
    model = build_tiny_model("llama", "AutoModelForCausalLM", vocab_size=len(TOKENS), initializer_range=0.1, **sizes)
    vector = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
    write_gguf(model, tmp_path / "model.gguf")
    sp.export_directions({f"block{layer}": vector}, tmp_path / "vector.gguf")
    options = "-m model.gguf --control-vector vector.gguf -p steer -t 1 --save-logits --logits-output-dir ."
    subprocess.run([program, *options.split()], cwd=tmp_path, check=True, capture_output=True, timeout=60)
    actual = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    ids = np.fromfile(tmp_path / "llamacpp-model-tokens.bin", np.int32).tolist()

    def compute_relative_error(block):
        expected = sp.intervene(model, [ids], {f"block{block}": vector}, pool="tokens")[0].numpy()
        return np.linalg.norm(expected - actual) / np.linalg.norm(actual)

    # llama.cpp keeps keys and values in float16.
    assert compute_relative_error(layer) < 0.01 and all(
        compute_relative_error(other) > 0.1 for other in range(LAYERS) if other != layer
    )
