"""What a language model's config says about how it computes."""

from transformers import PreTrainedConfig

_ROPE_SWITCH = "original_max_position_embeddings"


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Of a multimodal model, its language model's config; otherwise `config` itself."""
    text = getattr(config, "text_config", None)
    if text is None:
        return config
    text.name_or_path = config.name_or_path
    if hasattr(config, "tie_word_embeddings"):
        text.tie_word_embeddings = config.tie_word_embeddings
    return text


def keep_layers(config: PreTrainedConfig, count: int | None) -> None:
    """Cut a config down to its first `count` layers, if it has more."""
    if count and count < config.num_hidden_layers:
        config.num_hidden_layers = count
        if kinds := vars(config).get("layer_types"):
            config.layer_types = kinds[:count]


def ropes(config: PreTrainedConfig) -> list[dict]:
    """The rotary embedding's parameters: one set, or one for each kind of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict)]


def rope_switch(config: PreTrainedConfig) -> int | None:
    """The length past which LongRoPE encodes every position anew, which no cache can follow."""
    switching = (r for r in ropes(config) if "long_factor" in r or "long_mscale" in r)
    return min((rope[_ROPE_SWITCH] for rope in switching if _ROPE_SWITCH in rope), default=None)


def context_of(config: PreTrainedConfig) -> int | None:
    """How many positions a sequence may have."""
    limits = getattr(config, "max_position_embeddings", None), rope_switch(config)
    return min(filter(None, limits), default=None)


def window_of(config: PreTrainedConfig, layer: int) -> int | None:
    """How many positions a layer sees, by the rule that transformers builds its masks by."""
    # A config.json may hold a key that its architecture never reads.
    if not hasattr(type(config), "sliding_window"):
        return None
    kinds = getattr(config, "layer_types", None)
    return config.sliding_window if not kinds or kinds[layer] == "sliding_attention" else None
