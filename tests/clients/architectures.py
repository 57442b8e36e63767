"""Real architectures at a small size, with random weights. Each builder gives a model and its inputs."""

from functools import partial

import torch


def image_model(name, size=64, training=False, **options):
    import timm

    model = timm.create_model(name, num_classes=10, **options)
    return model.train(training), {"x": torch.randn(4, 3, size, size)}


def transformer(kind, config, inputs, **options):
    import transformers

    model = getattr(transformers, kind)(getattr(transformers, config)(**options))
    return model.eval(), inputs()


def text(decoder=False):
    """The second row is padded on the left, so that a causal model has queries that see no key."""
    ids, mask = torch.randint(3, 100, (2, 24)), torch.ones(2, 24, dtype=torch.long)
    mask[1, :5] = 0
    return {"input_ids": ids, "attention_mask": mask} | ({"labels": ids[:, :9].clone()} if decoder else {})


def speech():
    return {"input_features": torch.randn(2, 80, 60), "decoder_input_ids": torch.randint(3, 100, (2, 9))}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 96, 128)}


def detector(kind, config, **options):
    import transformers

    stages = {"depths": [1] * 4, "hidden_sizes": [32, 64, 64, 128], "out_features": ["stage2", "stage3", "stage4"]}
    sizes = {"d_model": 64, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "encoder_layers": 1, "decoder_layers": 2}
    backbone = transformers.ResNetConfig(**stages)
    model, inputs = transformer(kind, config, pixels, backbone_config=backbone, num_queries=20, **sizes, **options)
    for key, parameter in model.named_parameters():
        if "sampling_offsets" in key or "attention_weights" in key:  # They start at zero, or on whole pixels.
            torch.nn.init.normal_(parameter, std=0.1)
    return model, inputs


SMALL = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = SMALL | {"intermediate_size": 128}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EAGER = {"attn_implementation": "eager"}
WHISPER = {"vocab_size": 100, "d_model": 48, "max_source_positions": 30, "encoder_layers": 2, "decoder_layers": 2}
WHISPER |= TOKENS | {"decoder_start_token_id": 1}
T5 = {"vocab_size": 100, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "decoder_start_token_id": 0}

ARCHITECTURES = {
    "resnet": partial(image_model, "resnet18", channels=(16, 32, 48, 64)),
    "resnet-training": partial(image_model, "resnet26", training=True, channels=(8, 16, 24, 32), zero_init_last=False),
    "mobilenetv3-training": partial(image_model, "mobilenetv3_small_050", training=True),
    "efficientnet-training": partial(image_model, "test_efficientnet", training=True),
    "densenet-training": partial(image_model, "densenet121", training=True, block_config=(2, 2, 2), growth_rate=16),
    "convnext": partial(image_model, "test_convnext"),
    "nfnet": partial(image_model, "test_nfnet"),
    "vit": partial(image_model, "vit_tiny_patch16_224", img_size=64, depth=3, embed_dim=96),
    "swin": partial(image_model, "swinv2_tiny_window8_256", img_size=64, depths=(2, 2), embed_dim=48, drop_path_rate=0),
    "mambaout": partial(image_model, "test_mambaout"),
    "bert": partial(transformer, "BertForMaskedLM", "BertConfig", text, **WIDE),
    "gpt2": partial(transformer, "GPT2LMHeadModel", "GPT2Config", text, **SMALL, **EAGER, **TOKENS),
    "llama": partial(transformer, "LlamaForCausalLM", "LlamaConfig", text, **WIDE, num_key_value_heads=2),
    "mixtral": partial(
        transformer, "MixtralForCausalLM", "MixtralConfig", text, **WIDE, num_key_value_heads=2, **EAGER
    ),
    "t5": partial(transformer, "T5ForConditionalGeneration", "T5Config", partial(text, decoder=True), **T5),
    "whisper": partial(transformer, "WhisperForConditionalGeneration", "WhisperConfig", speech, **WHISPER),
    "deformable-detr": partial(detector, "DeformableDetrForObjectDetection", "DeformableDetrConfig"),
}
