"""Cases that the default configs and short inputs of `tests/sweep` do not reach."""

import torch
import transformers

from ..support.models import assert_same, batch, pair

SIZES = {
    64: "intra_bottleneck_size hidden_size d_model embedding_size emb_dim word_embed_proj_dim "
    "true_hidden_size pooler_hidden_size",
    48: "intermediate_size d_ff ffn_dim n_inner dff encoder_ffn_dim decoder_ffn_dim",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads num_key_value_heads",
    2: "num_hidden_layers encoder_layers decoder_layers num_decoder_layers",
    16: "head_dim d_kv rotary_dim",
    50: "vocab_size",
    1: "pad_token_id bos_token_id eos_token_id",
}


def small(kind):
    """A text model with no head, for tests that need one of a certain architecture."""
    defaults = transformers.AutoConfig.for_model(kind)
    stored = {*defaults.to_dict(), *defaults.attribute_map}
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in stored}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModel.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model


def test_a_model_that_rebuilds_its_layers_for_short_inputs_is_not_changed_by_being_read():
    stock, fast = pair("BigBirdModel", attention="eager", block_size=4, num_random_blocks=1)
    inputs = batch(lengths=(48, 30))
    assert_same(fast(**inputs)[0], stock(**inputs)[0])
    assert fast.encoder.layer[0].attention_type == "block_sparse"
