"""Tiny models of real architectures with random weights, each with a batch to train on."""

import functools
import re

import torch
import torch.nn.functional as F
import transformers as hf

from toys import seeded

WORDS, CLASSES, PIXELS = 96, 10, 32
# Rounding flips the few ReLUs whose input is close to 0. In a small batch, one flip more or less
# would decide the whole error. For the same reason, each token goes to both of two experts.
ROWS = 64

# The names that configurations have for each size. A configuration takes those that it knows.
SIZES = {
    WORDS: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size",
    64: "intermediate_size ffn_dim d_ff d_inner encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "max_encoder_position_embeddings max_decoder_position_embeddings max_2d_position_embeddings "
    "ffn_hidden_size dff max_position_embeddings shared_intermediate_size intermediate_size_mlp",
    32: "hidden_size d_model embedding_size emb_dim word_embed_proj_dim pooler_hidden_size "
    "true_hidden_size intra_bottleneck_size input_embedding_size output_embedding_size "
    "projection_dim image_size moe_intermediate_size shared_expert_intermediate_size",
    8: "head_dim d_kv attention_window block_size patch_size rotary_dim",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads",
    2: "num_hidden_layers encoder_layers decoder_layers num_decoder_layers num_key_value_heads "
    "num_experts num_local_experts n_routed_experts num_experts_per_tok eos_token_id",
    1: "bos_token_id",
    0: "pad_token_id",
}
# Each run would draw differently.
RANDOM = re.compile("drop|mask_(time|feature)_prob|jitter")


def tiny(kind, **changes):
    """A configuration of the class `kind`."""
    usual = kind()
    stored = {name: value for name, value in vars(usual).items() if not name.startswith("_")}
    values = {n: 0.0 for n, value in stored.items() if RANDOM.search(n) and type(value) is float}
    for size, names in SIZES.items():
        for name in (kind.attribute_map.get(name, name) for name in names.split()):
            if name in stored and not isinstance(stored[name], list | tuple):
                values[name] = size
    for name in kind.sub_configs:
        if isinstance(part := stored.get(name), hf.PreTrainedConfig):
            values[name] = tiny(type(part), **changes.pop(name, {})).to_dict()
    return kind(**values | changes)


def tokens(length=16):
    return torch.randint(3, WORDS, (ROWS, length), generator=torch.Generator().manual_seed(length))


def text():
    mask = torch.arange(16) < torch.tensor([[16], [16], [11], [6]]).repeat(ROWS // 4, 1)
    labels = tokens().masked_fill(~mask, -100)
    return {"input_ids": tokens() * mask, "attention_mask": mask.long(), "labels": labels}


def translation():
    return text() | {"labels": tokens(12)}


def images():
    return {"pixel_values": seeded(8, 3, PIXELS, PIXELS), "labels": torch.arange(8)}


def sound():
    return {"input_values": seeded(4, 800), "labels": tokens(5)[:4]}


def captions():
    pairs = {"pixel_values": images()["pixel_values"], "input_ids": tokens()[:8]}
    return pairs | {"return_loss": True}


def speech():
    return {"input_features": seeded(ROWS, 80, 32), "labels": tokens()}


def segments():
    return images() | {"labels": seeded(8, PIXELS, PIXELS).mul(4).long() % CLASSES}


WAVES = {
    "conv_dim": (16, 16),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 4),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
    "ctc_loss_reduction": "mean",
}
# The class that builds them, their batch, what they all need, and their types of model.
TASKS = [
    (
        hf.AutoModelForCausalLM,
        text,
        {},
        """gpt2 openai-gpt gpt_neo gpt_neox gptj gpt_bigcode codegen ctrl opt bloom falcon mpt xglm
        biogpt llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe qwen3_next gemma gemma2
        gemma3_text phi phi3 phimoe olmo olmo2 olmoe cohere granite granitemoe stablelm starcoder2
        persimmon nemotron glm4 smollm3 diffllama gpt_oss deepseek_v3 llama4_text mamba mamba2
        falcon_mamba jamba rwkv recurrent_gemma lfm2 xlnet apertus jetmoe""",
    ),
    (
        hf.AutoModelForMaskedLM,
        text,
        {},
        """bert roberta distilbert albert electra deberta deberta-v2 mobilebert mpnet convbert
        modernbert longformer big_bird roformer squeezebert fnet nystromformer esm layoutlm
        megatron-bert xlm rembert""",
    ),
    (
        hf.AutoModelForSeq2SeqLM,
        translation,
        {"decoder_start_token_id": 1},
        """t5 mt5 umt5 longt5 switch_transformers t5gemma bart mbart marian pegasus pegasus_x
        blenderbot m2m_100 led prophetnet""",
    ),
    (
        hf.AutoModelForImageClassification,
        images,
        {"num_labels": CLASSES},
        "vit beit dinov2 swin swinv2 resnet convnext poolformer focalnet",
    ),
    (hf.AutoModelForSemanticSegmentation, segments, {"num_labels": CLASSES}, "segformer"),
    (hf.AutoModelForCTC, sound, WAVES, "wav2vec2 hubert wavlm wav2vec2-conformer sew"),
    (hf.AutoModelForSpeechSeq2Seq, speech, {"decoder_start_token_id": 1}, "whisper"),
    (hf.AutoModel, captions, {}, "clip siglip"),
]
STAGES = {"depths": [2, 2], "patch_size": 2, "embed_dim": 16, "hidden_sizes": [16, 32]}
SWIN = STAGES | {"num_heads": [2, 4], "window_size": 4}
# What else a type of model needs to be small, or to have each kind of its layers.
CHANGES = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "deepseek_v3": {
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank"], 16),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
        **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
        "num_key_value_heads": 4,
    },
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 4),
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "longt5": {"encoder_attention_type": "transient-global", "local_radius": 3},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "prophetnet": {"num_encoder_layers": 2, "num_decoder_attention_heads": 4},
    "swin": SWIN,
    "swinv2": SWIN,
    "resnet": STAGES | {"layer_type": "basic"},
    "convnext": STAGES | {"num_stages": 2, "layer_scale_init_value": 0.1},
    "focalnet": STAGES,
    "poolformer": {"depths": [1] * 4, "hidden_sizes": [16] * 4},
    "segformer": {"depths": [1] * 4, "hidden_sizes": [16, 16, 40, 32], "decoder_hidden_size": 32},
    "whisper": {"max_source_positions": 16},
}
# Deeper nets with batch norms would show nothing, as their first gradient in bf16 is mostly noise.
TIMM = """test_byobnet test_convnext2 test_efficientnet test_efficientnet_evos test_efficientnet_gn
    test_efficientnet_ln test_mambaout test_nfnet test_resnet test_vit test_vit3 test_vit4
    mobilenetv3_small_050 lcnet_035 regnety_002 efficientvit_b0 mobilevit_xxs mobilevitv2_050
    edgenext_xx_small xcit_nano_12_p16_224 convnextv2_atto starnet_s050 fasternet_t0 pvt_v2_b0"""


def from_transformers(name, auto, batch, changes):
    model = auto.from_config(tiny(hf.CONFIG_MAPPING[name], **changes | CHANGES.get(name, {})))
    return model, lambda model: model(**batch()).loss


def from_timm(name):
    import timm  # It takes a second, which only these models should pay.

    size = {"img_size": PIXELS} if name.startswith("test_vit") else {}
    model = timm.create_model(name, num_classes=CLASSES, drop_rate=0.0, **size)
    # On a map of one pixel, linear attention is x / (x + 1e-5). Its slope has spikes that a nudge
    # of the weights hits or misses in fp32 too, which would make the comparison a lottery.
    side = 2 * PIXELS if name.startswith("efficientvit") else PIXELS
    pixels, labels = seeded(ROWS, 3, side, side), torch.arange(ROWS) % CLASSES
    return model, lambda model: F.cross_entropy(model(pixels).float(), labels)


# Each returns a model, and a function from that model or a copy of it to its loss.
ARCHITECTURES = {
    name: functools.partial(from_transformers, name, auto, batch, changes)
    for auto, batch, changes, names in TASKS
    for name in names.split()
} | {f"timm-{name}": functools.partial(from_timm, name) for name in TIMM.split()}
