"""The inputs that a model of transformers may take, and the calls that the sweep makes with them."""

import inspect
from unittest import mock

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.generation.continuous_batching import ContinuousBatchingManager

from pagefill.engines.transformers import continuous_batching

TOKENS = 13
BATCHING = "generate_batch"
# For these, transformers' batching differs from plain calls with any attention, so it is the judge.
BATCHED_OTHERWISE = ("moshi", "qwen3_omni_moe_thinker", "vibevoice")


def inputs_for(model):
    """Sets of inputs that the model may take, fullest first."""
    takes = inspect.signature(model.forward).parameters
    config = model.config
    vision = getattr(config, "vision_config", None) or config
    audio = getattr(config, "audio_config", None) or getattr(config, "encoder_config", None) or config
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(2, *shape, generator=generator)

    text = {}
    if "input_ids" in takes:
        text["input_ids"] = torch.randint(3, 30, (2, TOKENS), generator=generator)
        end = getattr(getattr(config, "text_config", None) or config, "eos_token_id", None)
        if isinstance(end, int) and end > 2 and not model.can_generate():  # or CLIP's kind pools the padding
            text["input_ids"][:, -1] = end
    elif "inputs_embeds" in takes:
        text["inputs_embeds"] = normal(TOKENS, getattr(config, "hidden_size", 1))
    others = []
    side = getattr(vision, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else tuple(side)
    for name in {"pixel_values", "pixel_values_videos"} & set(takes):
        channels = getattr(vision, "num_channels", 3)
        others.append({name: normal(channels, *sides)})
        others.append({name: normal(getattr(vision, "num_frames", 2), channels, *sides)})
    if "pixel_position_ids" in takes:
        places = torch.cartesian_prod(*[torch.arange(6)] * 2).expand(2, -1, -1)
        others.append({"pixel_values": normal(36, 3 * vision.patch_size**2), "pixel_position_ids": places})
    if "grid_thw" in takes and isinstance(patch := getattr(vision, "patch_size", None), int):
        grid, first = torch.tensor([[1, 4, 4], [1, 4, 8]]), next(iter(takes))
        frames = getattr(vision, "temporal_patch_size", 1)
        for shape in ((3 * frames * patch**2,), (3, patch, patch)):
            others.append({first: normal(24, *shape).flatten(0, 1), "grid_thw": grid})
    if "input_values" in takes:
        others += [{"input_values": normal(4000)}, {"input_values": normal(1, 4000)}]
    if "input_features" in takes:
        sizes = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
        bins = next((getattr(audio, name) for name in sizes if hasattr(audio, name)), 80)
        others += [{"input_features": normal(bins, 64)}, {"input_features": normal(64, bins)}]
        if "input_features_mask" in takes:
            others += [other | {"input_features_mask": torch.ones(2, 64).long()} for other in others[-2:]]
    if "past_values" in takes:
        steps = getattr(config, "context_length", None) or 64
        others += [{"past_values": normal(steps, 1)}, {"past_values": normal(steps)}]
    if "qformer_input_ids" in takes:
        others = [other | {"qformer_input_ids": text["input_ids"]} for other in others]
    decoder = {}
    if "decoder_input_ids" in takes:
        decoder["decoder_input_ids"] = torch.randint(3, 30, (2, 7), generator=generator)
    found = [text] * model.can_generate() + [text | other for other in others] + [text, *others]
    return [inputs | decoder for inputs in found if inputs]


def cases_for(model, inputs):
    """By name, functions from a model to the tensors that must match. Padding's own outputs need not."""
    first = next(iter(inputs.values()))
    lengths = [first.shape[1]] if first.dim() == 2 else first.shape[1:]
    masks = {"even": None}
    if "attention_mask" in inspect.signature(model.forward).parameters and first.dim() < 4:
        length = 64 if "input_features" in inputs and "input_ids" not in inputs else lengths[0]
        right = (torch.arange(length) < torch.tensor([[length], [length * 2 // 3]])).long()
        masks["right"] = right
        if {"input_ids", "inputs_embeds"} & set(inputs):
            masks["left"] = right.flip(1)

    def given(mask):
        return {name: x.clone() for name, x in inputs.items()} | (
            {} if mask is None else {"attention_mask": mask}
        )

    def forward(mask, **keywords):
        def run(model):
            result = model(**given(mask), **keywords)
            if isinstance(result, dict):  # as under sdpa, there are no weights to return
                result = {name: x for name, x in result.items() if name != "attentions"}
            outputs = [x for x in tree_leaves(result) if torch.is_tensor(x)]
            return outputs if mask is None else [without_padding(x, mask.bool()) for x in outputs]

        return run

    def generate(mask, **keywords):
        keywords |= {
            "do_sample": False,
            "num_beams": 1,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        keywords |= {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0, "use_cache": True}
        return lambda model: list(model.generate(**given(mask), **keywords).logits)

    no_cache = {"use_cache": False} if model.can_generate() else {}
    cases = {name: forward(mask, **no_cache) for name, mask in masks.items()}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        cases["last four"] = forward(None, logits_to_keep=4)
    if model.can_generate():
        side = "right" if model.config.is_encoder_decoder else "left"
        for name in sorted({"even", side} & set(masks)):
            cases[f"{name}, dynamic cache"] = generate(masks[name])
            cases[f"{name}, static cache"] = generate(masks[name], cache_implementation="static")
        if list(inputs) == ["input_ids"] and hasattr(model, BATCHING):
            cases[BATCHING] = batching_case(inputs["input_ids"])
    return cases


def without_padding(x, real):
    extended = torch.nn.functional.pad(real, (0, 1), value=True)  # by a class token
    return next((x[mask] for mask in (real, extended) if x.shape[:2] == mask.shape), x)


def batched(model, prompts):
    """The log probabilities of `generate_batch`'s tokens, with the prompts cut into chunks."""
    settings = transformers.GenerationConfig(
        max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    batching = transformers.ContinuousBatchingConfig(
        **{page: 16}, num_blocks=32, max_batch_tokens=8, use_cuda_graph=False, return_logprobs=True
    )
    handle = ContinuousBatchingManager._handle_critical_error
    with mock.patch.object(
        ContinuousBatchingManager, handle.__name__, autospec=True, side_effect=handle
    ) as spy:
        results = list(model.generate_batch(prompts, settings, batching, progress_bar=False).values())
    if spy.called:  # in its own thread
        raise spy.call_args.args[1]
    return [torch.tensor([result.logprobs for result in results])]


def one_by_one(model, prompts):
    """The same from plain calls, since transformers' own paged attention lacks some options."""
    rows = []
    for prompt in prompts:
        ids, row = list(prompt), []
        for _ in range(3):
            best = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
            ids.append(int(best.indices))
            row.append(best.values)
        rows.append(row)
    return [torch.tensor(rows)]


def batching_case(ids):
    prompts = [ids[0].tolist(), ids[1, :7].tolist()]

    def run(model):
        if model.config._attn_implementation != "pagefill":
            return (batched if model.config.model_type in BATCHED_OTHERWISE else one_by_one)(model, prompts)
        with continuous_batching(model):
            return batched(model, prompts)

    return run


def can_batch(model):
    """Whether `generate_batch` runs this model at all, with transformers' own attention."""
    try:
        batched(model, [[3] * TOKENS])
    except Exception:
        return False
    return True
