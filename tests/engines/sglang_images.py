"""Gemmas that take images. SGLang is given an image's embedding, since its vision tower is not our work."""

import json

import tokenizers
import torch
import transformers

from engine_models import NEW_TOKENS, TINY, change_weights
from sglang_models import ALTERNATING, GEMMA_4

BEGIN, IMAGE, END, AUDIO, VIDEO = range(251, 256)
IMAGE_TOKENS = 16
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def gemma_3(folder):
    config = transformers.Gemma3Config(
        text_config=TINY | ALTERNATING | {"query_pre_attn_scalar": 32, "tie_word_embeddings": True},
        vision_config=VISION | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=IMAGE_TOKENS,
        boi_token_index=BEGIN,
        image_token_index=IMAGE,
        eoi_token_index=END,
    )
    names = {"boi": "<start_of_image>", "image": "<image_soft_token>", "eoi": "<end_of_image>"}
    model, rounds, image, judge = _saved(
        folder, config, "Gemma3", names, {"image_processor": "ImageProcessor"}
    )
    return model, rounds, [image], judge  # this model takes a batch of images


def gemma_4(folder):
    config = transformers.Gemma4Config(
        text_config=TINY | GEMMA_4 | {"use_bidirectional_attention": "vision"},
        vision_config=VISION | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 16},
        boi_token_id=BEGIN,
        image_token_id=IMAGE,
        eoi_token_id=END,
        audio_token_id=AUDIO,
        video_token_id=VIDEO,
    )
    names = {
        "boi": "<|image>",
        "image": "<|image|>",
        "eoi": "<image|>",
        "audio": "<|audio|>",
        "video": "<|video|>",
    }
    parts = {"image_processor": "ImageProcessor", "video_processor": "VideoProcessor"}
    return _saved(folder, config, "Gemma4", names, parts | {"feature_extractor": "AudioFeatureExtractor"})


def _saved(folder, config, family, special, parts):
    """The model's folder, two rounds of prompts, their image, and a judge."""
    torch.manual_seed(0)
    folder, model = folder / "model", transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.get_input_embeddings().weight.data /= 32
    model.save_pretrained(folder)
    change_weights(
        folder, lambda weights: [weights.pop(name) for name in list(weights) if "vision_tower" in name]
    )
    words = {word: index for index, word in enumerate([*map(str, range(BEGIN)), *special.values()])}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0")),
        extra_special_tokens={f"{name}_token": word for name, word in special.items()},
    ).save_pretrained(folder)
    processor = {part: {f"{part}_type": family + kind} for part, kind in parts.items()}
    (folder / "processor_config.json").write_text(
        json.dumps(processor | {"processor_class": f"{family}Processor"})
    )

    def text(length):
        return torch.randint(3, BEGIN, (length,)).tolist()

    # Chunks of 32 would cut the first image in its prompt's first chunk, and the second in a later one.
    prompts = [[*text(before), BEGIN, *[IMAGE] * IMAGE_TOKENS, END, *text(3)] for before in (22, 52, 2)]
    image = torch.randn(IMAGE_TOKENS, TINY["hidden_size"])

    def judge(_, prompts):
        whole, causal = ([_greedy(model, prompt, image, kind) for prompt in prompts] for kind in (1, 0))
        assert all(a != b for a, b in zip(whole, causal, strict=True))
        return whole

    return str(folder), [prompts[:1], prompts[1:], [prompts[0][:-1] + text(2)]], image.tolist(), judge


@torch.no_grad()
def _greedy(model, prompt, image, image_type):
    ids = torch.tensor([prompt])
    keyword = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
    for _ in range(NEW_TOKENS):
        marked = (ids == IMAGE) & (torch.arange(ids.shape[1]) < len(prompt))
        embedded = model.get_input_embeddings()(ids)
        embedded[marked] = image
        logits = model(inputs_embeds=embedded, use_cache=False, **{keyword: marked * image_type}).logits
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], 1)
    return ids[0, len(prompt) :].tolist()
