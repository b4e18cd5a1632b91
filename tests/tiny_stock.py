"""A tiny random model of each stock family, with its real model and processor classes."""

import torch
import transformers as hf

from vlm_hidden_evo.data.prompts import byte_tokenizer

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
TEXT |= {"vocab_size": 400, "pad_token_id": 257, "bos_token_id": 256, "eos_token_id": 257, "initializer_range": 0.2}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
SQUARE = {"size": {"height": 32, "width": 32}}
PINPOINTS = [[32, 32], [32, 64], [64, 32], [64, 64], [32, 96], [64, 96]]


def words(placeholder, *others, **named):
    """A tokenizer with a family's special tokens, and a template that writes `placeholder` for an image."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|im_end|>", "bos_token": "<|im_start|>"})
    tokenizer.add_tokens([*others, *named.values()], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(named)
    part = "{% if part.type == 'image' %}" + placeholder + "{% else %}{{ part.text }}{% endif %}"
    turns = (
        "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
        + part
        + "{% endfor %}<|im_end|>{% endfor %}"
    )
    return tokenizer, {"chat_template": "<|im_start|>" + turns + "assistant:"}


def llava(kind):
    tokenizer, template = words("<image>", "<image>", "<video>")
    parts = {"text_config": hf.LlamaConfig(**TEXT), "image_token_index": 258, "vision_feature_layer": -1}
    if kind == "llava_onevision":
        images = hf.LlavaOnevisionImageProcessor(image_grid_pinpoints=PINPOINTS, **SQUARE)
        options = {
            "num_image_tokens": 16,
            "vision_feature_select_strategy": "full",
            "vision_aspect_ratio": "anyres_max_2",
        }
        processor = hf.LlavaOnevisionProcessor(
            images, tokenizer, hf.LlavaOnevisionVideoProcessor(), **options, **template
        )
        own = {"image_grid_pinpoints": PINPOINTS, "video_token_index": 259, "vision_aspect_ratio": "anyres_max_2"}
        return hf.LlavaOnevisionConfig(vision_config=hf.SiglipVisionConfig(**VISION), **parts, **own), processor
    options = {
        "patch_size": 8,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
        **template,
    }
    parts["vision_config"], crop = hf.CLIPVisionConfig(**VISION), {"crop_size": SQUARE["size"]}
    if kind == "llava":
        return hf.LlavaConfig(**parts), hf.LlavaProcessor(hf.CLIPImageProcessor(**SQUARE, **crop), tokenizer, **options)
    images = hf.LlavaNextImageProcessor(size={"shortest_edge": 32}, image_grid_pinpoints=PINPOINTS, **crop)
    return hf.LlavaNextConfig(image_grid_pinpoints=PINPOINTS, **parts), hf.LlavaNextProcessor(
        images, tokenizer, **options
    )


def idefics(kind):
    """Idefics3 spells the tiles' markers out in several tokens, as its released checkpoint does."""
    rows = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer, template = words(
        "<image>",
        "<image>",
        "<fake_token_around_image>",
        "<end_of_utterance>",
        *["<global-img>", *rows] * (kind == "smolvlm"),
    )
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    parts = {
        "vision_config": VISION | {"image_size": 64},
        "text_config": hf.LlamaConfig(**TEXT),
        "image_token_id": 258,
        "pad_token_id": 257,
    }
    if kind == "smolvlm":
        processor = hf.SmolVLMProcessor(
            hf.SmolVLMImageProcessor(**sizes), tokenizer, hf.SmolVLMVideoProcessor(), 16, **template
        )
        return hf.SmolVLMConfig(scale_factor=2, **parts), processor
    return hf.Idefics3Config(scale_factor=2, **parts), hf.Idefics3Processor(
        hf.Idefics3ImageProcessor(**sizes), tokenizer, 16, **template
    )


def qwen(kind):
    special = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer, template = words("<|vision_start|><|image_pad|><|vision_end|>", *special)
    ids = dict(
        zip(
            ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"),
            range(258, 262),
            strict=True,
        )
    )
    vision = {
        "depth": 1,
        "num_heads": 2,
        "patch_size": 8,
        "hidden_size": 16,
        "out_hidden_size": 32,
        "intermediate_size": 16,
    }
    name, own = {
        "qwen2_vl": ("Qwen2VL", {"embed_dim": 16, "hidden_size": 32}),
        "qwen2_5_vl": ("Qwen2_5_VL", {"window_size": 32, "fullatt_block_indexes": []}),
        "qwen3_vl": ("Qwen3VL", {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}),
    }[kind]
    text = TEXT | {
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
    }
    images = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 256, "longest_edge": 96 * 96})
    videos = hf.Qwen3VLVideoProcessor() if kind == "qwen3_vl" else hf.Qwen2VLVideoProcessor()
    processor = getattr(hf, f"{name}Processor")(images, tokenizer, videos, **template)
    return getattr(hf, f"{name}Config")(text_config=text, vision_config=vision | own, **ids), processor


def internvl(_):
    named = {
        "context_image_token": "<IMG_CONTEXT>",
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "video_token": "<video>",
    }
    tokenizer, template = words("<IMG_CONTEXT>", **named)
    images = hf.GotOcr2ImageProcessor(size={"height": 64, "width": 64}, crop_to_patches=True, max_patches=4)
    parts = {"vision_config": VISION | {"image_size": 64}, "text_config": hf.Qwen2Config(**TEXT)}
    processor = hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 16, **template)
    return hf.InternVLConfig(image_token_id=258, image_seq_length=16, **parts), processor


def gemma3(_):
    tokenizer, template = words(
        "<start_of_image>", image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
    )
    text = TEXT | {
        "head_dim": 16,
        "query_pre_attn_scalar": 7,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    }
    ids = {"image_token_index": 258, "boi_token_index": 259, "eoi_token_index": 260}
    processor = hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size={"height": 64, "width": 64}), tokenizer, image_seq_length=16, **template
    )
    return hf.Gemma3Config(
        text_config=text, vision_config=VISION | {"image_size": 64}, mm_tokens_per_image=16, **ids
    ), processor


def mllama(_):
    tokenizer, template = words("<|image|>", "<|image|>", "<|python_tag|>")
    vision = VISION | {
        "attention_heads": 2,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 32,
    }
    text = TEXT | {
        "num_hidden_layers": 4,
        "cross_attention_layers": [1, 3],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    }
    processor = hf.MllamaProcessor(hf.MllamaImageProcessor(max_image_tiles=4, **SQUARE), tokenizer, **template)
    return hf.MllamaConfig(vision_config=vision, text_config=text, image_token_index=258), processor


BUILDERS = dict.fromkeys(("llava", "llava_next", "llava_onevision"), llava) | dict.fromkeys(
    ("idefics3", "smolvlm"), idefics
)
BUILDERS |= dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), qwen) | {
    "internvl": internvl,
    "gemma3": gemma3,
    "mllama": mllama,
}


def build(kind):
    config, processor = BUILDERS[kind](kind)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith(("_gate", "mm_input_projection_weight")):  # zero when fresh, which would hide the image
            weight.data.normal_()
    return model, processor
