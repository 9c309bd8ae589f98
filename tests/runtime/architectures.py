"""Tiny random models of any causal family in transformers, and their parity with unbatched forward passes.

``bench/parity.py`` runs this over every family.
"""

import random
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from shapeprobe.runtime.capture_job import CaptureJob
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import load

VOCABULARY_SIZE, LAYER_COUNT, MAX_LENGTH = 96, 4, 30
_MAX_PARAMETER_COUNT = 20_000_000

_SIZES = {
    VOCABULARY_SIZE: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size n_embd d_model dim emb_dim embed_dim embedding_size word_embed_proj_dim embedding_dim lru_width"
    " attention_hidden_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim n_inner d_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff"
    " intermediate_size_mlp dense_intermediate_size shared_intermediate_size prefix_dense_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"
    " num_key_value_heads"
    " num_decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads"
    " linear_num_key_heads rotary_dim index_n_heads swa_num_attention_heads swa_num_key_value_heads linear_num_heads",
    8: "head_dim d_head dim_head kv_channels global_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim swa_head_dim"
    " linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size mamba_d_head"
    " mamba_head_dim mamba_n_heads n_mamba_heads mamba_num_heads mamba_chunk_size chunk_size"
    " hidden_size_per_layer_input",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank"
    " q_lora_rank o_lora_rank expert_ffn_hidden_size index_head_dim",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    512: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
}
_TINY_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTH_NAMES = (
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks"
)
_TINY_SETTINGS |= dict.fromkeys(_DEPTH_NAMES.split(), LAYER_COUNT)
_TINY_SETTINGS |= {"initializer_range": 0.2, "init_std": 0.2, "is_decoder": True, "use_mamba_kernels": False}
_WINDOW_NAMES = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "index_topk")
#: Additional settings that individual families require.
_FAMILY_SETTINGS = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYER_COUNT},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16},
}


def _shrink_config(default, window=None):
    """Return the settings that reduce the configuration ``default`` to a tiny model."""
    config_values = default.to_dict()
    depth = next((config_values[name] for name in _DEPTH_NAMES.split() if name in config_values), None)
    settings = {name: size for name, size in _TINY_SETTINGS.items() if name in config_values}
    settings |= {name: window for name in _WINDOW_NAMES if window and config_values.get(name)}
    for name, value in config_values.items():
        if hasattr(inner := vars(default).get(name), "to_dict"):
            settings[name] = type(inner)(**_shrink_config(inner, window))
        elif name.endswith("token_id") and isinstance(value, int) and value >= VOCABULARY_SIZE:
            settings[name] = 1
        elif isinstance(value, list) and len(value) == depth and name not in settings:
            # Retain every layer type.
            layer_types = [layer_type for index, layer_type in enumerate(value) if layer_type not in value[:index]]
            settings[name] = (layer_types * LAYER_COUNT)[:LAYER_COUNT]
    return settings


def has_window(family):
    import transformers

    config_values = transformers.CONFIG_MAPPING[family]().get_text_config().to_dict()
    return any(config_values.get(name) for name in _WINDOW_NAMES)


def build_causal_model(family, window=None, **settings):
    import transformers

    config_class = transformers.CONFIG_MAPPING[family]
    config = config_class(**_shrink_config(config_class(), window) | _FAMILY_SETTINGS.get(family, {}) | settings)
    # Count parameters on the meta device first: a size missing from _SIZES could exhaust memory.
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config)
    if (count := sum(tensor.numel() for tensor in chain(empty.parameters(), empty.buffers()))) > _MAX_PARAMETER_COUNT:
        raise ValueError(f"the reduced {family} model still has {count:,} parameters")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def create_edge_case_rows():
    """Return rows of 1 to 30 token ids. In sorted order, 20 duplicates and 20 nested prefixes precede any fork."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(10, VOCABULARY_SIZE) for _ in range(count)]

    nested_row, prefixes = [4, *tokens(20)], [[5, *tokens(length)] for length in (1, 4, 9)]
    branching = [prefix + tokens(length) for prefix in prefixes for length in (1, 3, 3, 8)]
    return [
        *[[3, 11, 12, 13]] * 20,
        *(nested_row[:n] for n in range(2, 22)),
        *branching,
        [6],
        [7, *tokens(MAX_LENGTH - 1)],
    ]


@dataclass(frozen=True)
class ParityResult:
    layout: str
    #: The largest relative error of any token's logits.
    error: float
    sites: frozenset[str]
    #: The relative error of ``block1 − block0 = attn1 + mlp1``, over whichever of those two the model has.
    branch_error: float | None


def compute_unbatched_logits(model, rows):
    with torch.no_grad():
        distinct = {row: model(torch.tensor([row]), use_cache=False).logits[0] for row in set(map(tuple, rows))}
    return torch.cat([distinct[tuple(row)] for row in rows]).numpy()


def compute_relative_error(actual, expected):
    return float((np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-20)).max())


def measure_parity(model, rows, expected=None):
    network, inputs = load(model).body, ModelInputs.from_values(rows, pool="tokens")
    sites = frozenset(network.trace_sites(network.create_loader(inputs)).sites)
    stream = [name for name in ("block0", "block1", "attn1", "mlp1") if name in sites]
    job = CaptureJob.prepare(network, inputs, ["logits", *stream])
    values = job.capture_deduplicated(range(len(rows)))
    error = compute_relative_error(
        values["logits"], compute_unbatched_logits(model, rows) if expected is None else expected
    )
    branches = [values[name] for name in stream[2:]]
    branch_error = compute_relative_error(values["block0"] + sum(branches), values["block1"]) if branches else None
    return ParityResult(job.loader.layout, error, sites, branch_error)
