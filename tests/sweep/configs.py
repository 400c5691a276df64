"""Shrinks the default config of any architecture, going by the names of its fields.

Each table is searched in order, and the first pattern that is found in a field's name decides.
"""

import copy
import dataclasses
import re

from transformers import PreTrainedConfig

VOCABULARY = 256


def _at_most(limit):
    return lambda value: min(value, limit)


# A rule is the new value, or a function of the old one.
_COUNTS = {
    r"kv_shared_layers|mtp_layers|nextn": lambda value: 1 if value == 1 else 0,
    r"^(unpadded_|src_|tgt_|decoder_|encoder_|entity_|text_)?vocab_size$": VOCABULARY,
    r"^vocab_size_per_layer_input$": VOCABULARY,
    # With these, two layers and four experts still include each kind.
    r"first_k_dense|num_dense_layers|max_window_layers|layer_offset|layer_start_index": 1,
    r"^n_group$|topk_group|n_groups": 1,
    r"layer_period|sliding_window_pattern|layer_interval|attention_interval": 2,
    r"per_tok|top_?k_experts|moe_top_?k|moe_k$|shared_experts": _at_most(2),
    r"(^|_)layers$|^n_layer$|^depth$": _at_most(2),
    # A window must be shorter than the text, or it would hide nothing.
    r"sliding_window(_size)?$|local_attention$|attention_window(_size)?$": 8,
    r"attention_chunk_size": 64,  # which, as in use, only a long text fills
    r"chunk_size$|index_topk": 8,
    r"experts$|expert_num": _at_most(4),
    r"^max_source_positions": 32,
    r"^num_queries$": _at_most(8),
    r"tokens_per_image|^image_seq_length|^resampler_n_latents": 4,
    r"^pooling_kernel_size": 2,
}
_WIDTHS = {
    r"(mamba_n|mamba_num|n_mamba)_heads": 8,
    r"key_value_heads|kv_heads|kv_n_heads|linear_num_key_heads": _at_most(2),
    r"heads$|^n_head$": lambda value: 4 if value > 1 else 1,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 8,
    r"head_dim$|d_kv|d_head|dim_head|kv_channels|head_size|query_pre_attn": 16,
    r"d_state|state_size|lora_rank": 16,
    # A small number under one of these names is a factor, and not a width.
    r"d_ssm|intermediate|ffn|d_ff|inner|mlp_dim|feed_?forward": lambda x: 128 if x > 16 else x,
    r"hidden_size|d_model|n_embd|embed|emb_dim|_dim$|^dim$|width$|hidden_features": _at_most(64),
}
# These look like widths, but the inputs have to fit them.
_NOT_WIDTHS = r"position_emb|pos_emb|input_dim"
# For fields that default to None, though the model cannot be built without them.
_REQUIRED = {
    r"(num|routed|local)_experts$": 4,
    r"per_tok|value_heads|shared_experts": 2,
    r"^head_dim": 16,
    r"^vocab_size$": VOCABULARY,
}
# For lists with an entry for each stage of a model.
_STAGES = {
    r"^depths$|block_repeats": lambda values: type(values)(min(x, 2) for x in values),
    r"^(conv|tdnn)_dim": lambda values: type(values)(min(x, 32) for x in values),
    r"indexes$|feature_layer": lambda values: [1],
    r"^hidden_sizes$": list,  # some backbones fail on their own default, a tuple
}
_TOKEN_IDS = r"token_(id|index)$|^(pad|eos|bos)_index"
# Our dropout has its own random stream, so results can be compared only without any.
_RANDOMNESS = r"drop|jitter|noise|mask_(time|feature)_prob"

_NARROW_STAGES = {"hidden_sizes": [128, 128, 128, 128]}
_ONE_TILE = {"image_grid_pinpoints": [[56, 56]]}
# What the rules above cannot guess. Without it an architecture fails in stock, or is slow.
NEEDED_SETTINGS = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bamba": {"attn_layer_indices": [1]},
    "bit": _NARROW_STAGES,
    "convnext": _NARROW_STAGES,
    "convnextv2": _NARROW_STAGES,
    "dinov3_convnext": _NARROW_STAGES,
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "florence2": {"embed_dim": [32] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    # A smaller image ends as one token, and batch norms over so few amplify stock's own rounding.
    "levit": {"image_size": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"intermediate_size": 256, "projector_input_dim": 64},
    "llava_next": _ONE_TILE,
    "llava_next_video": _ONE_TILE,
    "llava_onevision": _ONE_TILE,
    "mamba2": {"num_heads": 8},
    "mllama": {
        "cross_attention_layers": [1],
        "intermediate_layers_indices": [0],
        "vision_output_dim": 128,
    },
    "mobilevitv2": {"image_size": 64},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "resnet": _NARROW_STAGES,
    "sam2_hiera_det_model": {"image_size": [128, 128]},
    "sam2_vision_model": {"image_size": [128, 128]},
    "swin2sr": {"image_size": 8},
    "xmod": {"default_language": "en_XX"},
}


def _rule_for(name, table):
    return next((rule for pattern, rule in table.items() if re.search(pattern, name)), None)


def _own_fields(config):
    """The fields that the architecture declares, less those that every config has."""
    fields = dataclasses.fields(config)
    return [x for x in fields if x.name[0] != "_" and x.name not in vars(PreTrainedConfig)]


def _stored_value(config, name):
    stored = vars(config)
    return stored.get(config.attribute_map.get(name, name), stored.get(name))


def _lists_by_layer(values, depth):
    """In a shallow model a list may have that length by chance, so its name must say so too."""
    return {
        name: value
        for name, value in values.items()
        if type(value) in (list, tuple) and len(value) == depth and (depth > 8 or "layer" in name)
    }


def _one_layer_of_each_kind(lists_by_layer):
    kinds = [repr(entries) for entries in zip(*lists_by_layer.values(), strict=True)]
    firsts = sorted({kinds.index(kind) for kind in kinds})
    return firsts * 2 if len(firsts) == 1 else firsts[:4]


def _small_token_id(name, value, small_ids):
    if value is None:
        return 0 if name.startswith(("pad", "decoder_start")) else None
    token = value[0] if isinstance(value, (list, tuple)) else value
    if token is None or token < 4:
        return token
    return small_ids.setdefault(token, 200 + len(small_ids))


def _dependent_fields(config, old, new, narrow):
    """The fields that must agree with others."""
    fields = {}
    heads = old.get("num_attention_heads")
    if heads and old.get("num_key_value_heads") == heads:
        fields["num_key_value_heads"] = new.get("num_attention_heads")
    heads_by_stage = old.get("num_heads")
    if narrow and isinstance(heads_by_stage, (list, tuple)) and type(old.get("embed_dim")) is int:
        fields["embed_dim"] = 8 * heads_by_stage[0]
        if "window_size" in old:  # it must fit the last stage's image
            fields["window_size"] = 2
    # What follows a backbone expects as many feature maps as before.
    feature_maps = vars(config).get("_out_indices") or ()
    if len(feature_maps) > 1 and "depths" in old:
        fields["out_indices"] = feature_maps
    elif len(feature_maps) > 1:
        fields |= {"out_indices": list(range(1, len(feature_maps) + 1)), "num_hidden_layers": 4}
    if type(old.get("patch_size")) is type(old.get("image_size")) is int and "depths" not in old:
        fields["image_size"] = 4 * old["patch_size"]
    elif narrow and (size := old.get("image_size")):
        # A pyramid of stages halves the image five times.
        fields["image_size"] = min(size, 64) if type(size) is int else [min(x, 64) for x in size]
    return fields


def shrink(config, settings, narrow, small_ids=None):
    """A shallow config, with small widths too if `narrow`. Sub-configs are shrunk alike.

    A setting goes to every config that has the field. `small_ids` maps each special token to its
    new id, so that the sub-configs agree.
    """
    small_ids = {} if small_ids is None else small_ids
    sizes = _COUNTS | _WIDTHS if narrow else _COUNTS
    defaults = {field.name: field.default for field in _own_fields(config)}
    old = {name: _stored_value(config, name) for name in defaults}
    depth = getattr(config, "num_hidden_layers", None)
    by_layer = _lists_by_layer(old, depth)
    layers = _one_layer_of_each_kind(by_layer)

    new = {}
    for name, value in old.items():
        size = None if re.search(_NOT_WIDTHS, name) else _rule_for(name, sizes)
        if isinstance(value, PreTrainedConfig):
            new[name] = shrink(value, settings, narrow, small_ids)
        elif name in by_layer:
            new[name] = [128 if "intermediate" in name else value[i] for i in layers]
        elif re.search(_TOKEN_IDS, name):
            new[name] = _small_token_id(name, value, small_ids)
        elif type(value) is float and re.search(_RANDOMNESS, name):
            new[name] = 0.0
        elif type(value) is int and value > 0 and size is not None:
            if layers and value == depth and "layer" in name:
                new[name] = len(layers)
            else:
                new[name] = size(value) if callable(size) else size
        elif isinstance(value, (list, tuple)) and (rule := _rule_for(name, _STAGES)):
            new[name] = rule(value)
        elif value is None:
            if required := _rule_for(name, _REQUIRED):
                new[name] = required
        # A field that defaults to None was worked out from the old sizes, and will be again.
        elif defaults[name] is not None or name == "rope_parameters":
            new[name] = copy.deepcopy(value)

    new |= _dependent_fields(config, old, new, narrow)
    new |= {key: x for key, x in settings.items() if key in old or key == "attn_implementation"}
    return type(config)(**new)
