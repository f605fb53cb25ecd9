"""Tiny random models that take more than text or are no decoders, and what transformers makes of them."""

import json
import shutil
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from engine_models import NEW_TOKENS, TINY, change_weights, tiny

BOI, EOI, IMAGE, VIDEO = 252, 253, 254, 255
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"patch_size": 4, "initializer_range": 0.2}
GEMMA = TINY | {"tie_word_embeddings": True, "layer_types": ["sliding_attention", "full_attention"]}


def text(length):
    return torch.randint(8, 240, (length,)).tolist()


def continued(tokens, logits_after):
    """The greedy answer, from a function that gives the logits after a tensor of tokens."""
    for _ in range(NEW_TOKENS):
        with torch.no_grad():
            tokens = [*tokens, int(logits_after(torch.tensor([tokens]))[0, -1].argmax())]
    return tokens[-NEW_TOKENS:]


def gemma3():
    """An image is 16 tokens. vLLM would leave them causal under a narrower window."""
    config = transformers.Gemma3Config(
        text_config=GEMMA | {"sliding_window": 20, "query_pre_attn_scalar": 32},
        vision_config=VISION | {"image_size": 16},
        mm_tokens_per_image=16,
        boi_token_index=BOI,
        eoi_token_index=EOI,
        image_token_index=IMAGE,
    )
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    return config, pixels, {"image_seq_length": 16}, BOI, (16, 16)


def gemma4():
    """An image is 70 tokens, which outgrow the window. Full layers stay causal, and have wider heads."""
    own = {"sliding_window": 20, "global_head_dim": 64, "use_bidirectional_attention": "vision"}
    config = transformers.Gemma4Config(
        text_config=GEMMA | own | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 256},
        vision_config=VISION | {"num_key_value_heads": 2, "head_dim": 16, "default_output_length": 70},
        boi_token_id=BOI,
        eoi_token_id=EOI,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )
    pixels = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    others = {
        "image_seq_length": 70,
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    return config, pixels, others, IMAGE, (7 * 12, 10 * 12)


def with_images(folder, family):
    """The model's folder, its prompts, and a judge of the prompts as vLLM has expanded them."""
    torch.manual_seed(0)
    config, pixels, processor, marker, size = family()
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.get_input_embeddings().weight.data /= 32
    for name, weight in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # it starts as zeros
            weight.data.normal_(0, 0.2)
    model.save_pretrained(folder / "model")
    if family is gemma3:
        change_weights(folder / "model", _named_as_released)
    name = type(config).__name__.removesuffix("Config")
    processor |= {"processor_class": f"{name}Processor", "image_processor": pixels.to_dict()}
    (folder / "model/processor_config.json").write_text(json.dumps(processor))
    _tokenizer().save_pretrained(folder / "model")

    images = torch.randint(256, (2, *size, 3), dtype=torch.uint8).numpy()
    prompts = [{"tokens": [*text(before), marker, *text(3)]} for before in (25, 2)]
    for number, prompt in enumerate(prompts):
        np.save(prompt.setdefault("image", str(folder / f"{number}.npy")), images[number])

    def answer(tokens, image, spans):
        inputs = pixels([image], return_tensors="pt") if image is not None else {}
        inputs = {key: value for key, value in inputs.items() if not key.startswith("num_")}
        kinds = "token_type_ids" if family is gemma3 else "mm_token_type_ids"
        return continued(tokens, lambda ids: model(ids, **inputs, **{kinds: (ids == IMAGE) * spans}).logits)

    def judge(expanded, spans=1):
        return [answer(tokens, image, spans) for tokens, image in zip(expanded, [*images, None], strict=True)]

    return str(folder / "model"), [[*prompts, text(30)]], judge


def _named_as_released(weights):
    for name in list(weights):
        weights[name.replace("vision_tower.", "vision_tower.vision_model.")] = weights.pop(name)


def _tokenizer():
    """It knows only the tokens that Gemma's processors look for."""
    marks = {f"{name}_token": f"<{name}>" for name in ("boa", "eoa", "audio", "boi", "eoi", "image")}
    words = ["<pad>", "<bos>", "<eos>", "<unk>", *("\n" * n for n in range(1, 5))]
    words += [*(f"w{n}" for n in range(len(words), BOI - 3)), *marks.values(), "<|video|>"]
    model = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model),
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=marks,
    )


def whisper(folder):
    """With the released tokenizer and feature extractor. Returns the folder, the prompts and the tokens."""
    from huggingface_hub import snapshot_download

    torch.manual_seed(0)
    released = snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt"])
    shutil.copytree(released, folder / "model")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig.from_pretrained(released, d_model=64, init_std=0.3, **sizes)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.save_pretrained(folder / "model")
    extract = transformers.WhisperFeatureExtractor.from_pretrained(released)

    prompts, tokens = [], []
    for number, length in enumerate((3, 20, 1)):
        audio = torch.sin(torch.arange(16000 * 30) ** (1.1 + 0.1 * number) / 20).numpy()
        np.save(file := str(folder / f"{number}.npy"), audio)
        prompts.append({"tokens": [config.decoder_start_token_id, *text(length)], "audio": file})
        with torch.no_grad():
            heard = model.model.encoder(**extract(audio, sampling_rate=16000, return_tensors="pt"))
        tokens.append(
            continued(
                prompts[-1]["tokens"],
                lambda ids, heard=heard: model(encoder_outputs=heard, decoder_input_ids=ids).logits,
            )
        )
    return str(folder / "model"), [prompts], tokens


def encoder(folder, auto_class, family, **changes):
    """The folder, the prompts, and transformers' output for each."""
    torch.manual_seed(0)
    sizes = {name: size for name, size in TINY.items() if name not in ("num_key_value_heads", "head_dim")}
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder / "model")
    _tokenizer().save_pretrained(folder / "model")
    prompts = [text(length) for length in (75, 1, 40)]
    with torch.no_grad():
        return str(folder / "model"), [prompts], [model(torch.tensor([ids]))[0][0] for ids in prompts]


def block_diffusion(folder, block=4, mask=100):
    """A Llama's weights as Nemotron's diffusion model, which fills a block of masks from the left.

    A block sees itself whole while it is filled, and is then stored causally.
    """
    plain, rounds = tiny(folder)
    model = shutil.copytree(plain, folder / "diffusion")
    change_weights(
        model, lambda weights: weights.update({"diffusion_head.weight": weights.pop("lm_head.weight")})
    )
    config = json.loads(Path(plain, "config.json").read_text())
    config |= {"model_type": "nemotron_labs_diffusion", "architectures": ["NemotronLabsDiffusionModel"]}
    (model / "config.json").write_text(json.dumps(config | {"block_size": block, "mask_token_id": mask}))
    llama = transformers.AutoModelForCausalLM.from_pretrained(plain, attn_implementation="eager")

    def answer(prompt):
        def logits_after(ids):
            left = block - (ids.shape[1] - len(prompt)) % block
            padded = torch.nn.functional.pad(ids, (0, left), value=mask)
            hidden = torch.full((padded.shape[1],) * 2, -torch.inf).triu(1)
            hidden[-block:] = 0
            logits = llama(padded, attention_mask=hidden[None, None]).logits[:, : ids.shape[1] + 1]
            return logits.index_fill(2, torch.tensor(mask), -torch.inf)

        return continued(prompt, logits_after)

    return str(model), rounds, lambda _, prompts: list(map(answer, prompts))


class CacheScaledByToken(transformers.DynamicCache):
    def update(self, k, v, *arguments, **keywords):
        scales = (x.abs().amax(-1, keepdim=True) / 448 for x in (k, v))
        k, v = ((x / s).to(torch.float8_e4m3fn).float() * s for x, s in zip((k, v), scales, strict=True))
        return super().update(k, v, *arguments, **keywords)
