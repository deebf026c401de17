"""What is particular to Qwen3-VL."""

import contextlib

import pytest
import torch
import transformers

import sweep
from helpers import (
    PICTURES,
    assert_exact_tokens,
    assert_passes,
    assert_refused,
    breach,
    edit_json,
    kept,
    save_texture,
    shallow,
    stages,
)
from test_serve import Server

# The blocks are tapped out of order, one is not there, and the decoder ends before the last feature.
TOWER = {
    "depth": 2,
    "hidden_size": 40,
    "num_heads": 2,
    "out_hidden_size": 72,
    "deepstack_visual_indexes": [1, 0, 5],
    "num_position_embeddings": 25,
    "patch_size": 10,
    "spatial_merge_size": 3,
}
# The sections ask for more than a third of the frequencies.
DECODER = {
    "hidden_size": 72,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 20,
    "attention_bias": True,
    "rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 6]},
}


def test_another_geometry_saved_by_transformers_gives_transformers_own_tokens(parity, checkpoint, tmp_path):
    source, saved = checkpoint("qwen3_vl"), tmp_path / "saved"
    edit_json(source / "config.json", lambda config: config["vision_config"].update(TOWER))
    edit_json(source / "config.json", lambda config: config["text_config"].update(DECODER))
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        edit_json(source / name, lambda config: config.update(patch_size=10, merge_size=3))
    torch.manual_seed(0)
    model = transformers.Qwen3VLForConditionalGeneration(transformers.AutoConfig.from_pretrained(source)).float()
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(saved, max_shard_size="200KB")
    processor = transformers.AutoProcessor.from_pretrained(source)
    processor.save_pretrained(saved)

    pictures, prompt = [PICTURES / "strip.png", PICTURES / "tall.png"], "Which is taller?"
    images = [f"--image={picture}" for picture in pictures]
    result = parity("run", "--model", saved, *images, "--prompt", prompt, "--max-new-tokens", 4)
    assert_passes(result)
    assert_exact_tokens(result)
    deepstack = [name for name in stages(result) if "deepstack" in name]
    assert deepstack == ["vision.deepstack.0", "vision.deepstack.1", "text.deepstack.0"]

    content = [*({"type": "image", "path": str(picture)} for picture in pictures), {"type": "text", "text": prompt}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    tokens = model.eval().generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert result.report["cases"][0]["tokens"] == tokens.tolist()


def test_the_server_gives_the_answer_that_was_judged(parity):
    judged = parity("run", *shallow("qwen3_vl"), "--golden", "--case", "wide_image").report["cases"][0]
    with contextlib.closing(Server(*shallow("qwen3_vl"), "--unqualified", "--context", 128)) as server:
        served = server.ask(judged["prompt"], ["wide.png"], max_tokens=len(judged["tokens"]))
    assert served.choices[0].message.content == judged["answers"][0]["text"]


def video(folder, frames, height, width):
    folder.mkdir()
    for frame in range(frames):
        save_texture(folder / f"{frame}.png", height, width, frame)
    return folder


@pytest.mark.parametrize(
    ("frame", "settings", "resized"),
    [
        ((100, 140), {"size": {"shortest_edge": 4096, "longest_edge": 30000}}, [64, 96]),
        ((100, 140), {"cap_pixels_per_frame": True, "max_video_tokens": 5}, [32, 64]),
        ((9, 20), {}, [32, 64]),
    ],
)
def test_a_videos_frames_share_a_budget_and_have_timestamps(parity, checkpoint, tmp_path, frame, settings, resized):
    folder = checkpoint("qwen3_vl")
    edit_json(folder / "video_preprocessor_config.json", lambda config: config.update(settings))
    words = ("--video", video(tmp_path / "frames", 3, *frame), "--fps", 2, "--prompt", "Why?", "--max-new-tokens", 2)
    result = parity("run", "--model", folder, *words, "--keep-tensors")
    assert_passes(result)
    assert list(kept(result, "image.0.resized")["actual"].shape) == [3, *resized, 3]
    text = transformers.AutoTokenizer.from_pretrained(folder).decode(kept(result, "input_ids")["actual"].tolist())
    assert "user\n<0.2 seconds><|vision_start|><|video_pad|>" in text
    assert "<|vision_end|><1.0 seconds><|vision_start|>" in text


def test_a_video_of_one_frame_is_refused(parity, tmp_path):
    frames = video(tmp_path / "frames", 1, 64, 64)
    result = parity("run", "--family", "qwen3_vl", "--geometry", "shallow", "--video", frames, "--prompt", "Why?")
    assert_refused(result, "at least 2 frames", "--image")


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "qwen3_moe"])
def test_the_mixture_of_experts_is_refused_by_name(parity, checkpoint, model_type):
    folder = checkpoint("qwen3_vl")
    edit_json(folder / "config.json", lambda config: config.update(model_type=model_type))
    assert_refused(parity("run", "--model", folder), model_type, "mixture of experts", "--trace")


def test_the_mixture_of_experts_is_judged_from_a_trace(parity, checkpoint, tmp_path):
    source, saved = checkpoint("qwen3_vl"), tmp_path / "saved"
    dense = transformers.AutoConfig.from_pretrained(source).to_dict()
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    for part in (dense, dense["text_config"], dense["vision_config"]):
        del part["model_type"]
    torch.manual_seed(0)
    config = transformers.Qwen3VLMoeConfig(**dense | {"text_config": dense["text_config"] | experts})
    transformers.Qwen3VLMoeForConditionalGeneration(config).float().save_pretrained(saved)
    transformers.AutoProcessor.from_pretrained(source).save_pretrained(saved)
    request = ("--image", PICTURES / "small.png", "--prompt", "Why?")
    assert parity("capture", "--model", saved, *request, "--out", "trace.safetensors").code == 0
    result = parity("run", "--model", saved, "--trace", "trace.safetensors", "--partial")
    assert_passes(result)
    assert "model.language_model.layers.1" in stages(result)


def add_no_features(model):
    model.language_model._deepstack_process = lambda hidden, *_: hidden


def add_features_before_their_layers(model):
    decoder, given = model.language_model, {}
    add = decoder._deepstack_process
    add_no_features(model)
    decoder.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True)
    decoder.layers[0].register_forward_pre_hook(
        lambda _, args: (add(args[0], given["visual_pos_masks"], given["deepstack_visual_embeds"][0]),)
    )


def align_table_at_edges(model):
    model.visual.interpolation_align_corners = False


@pytest.mark.parametrize(
    ("fault", "stage", "cause"),
    [
        (add_no_features, "model.language_model.layers.1", "deepstack-dropped"),
        (add_features_before_their_layers, "model.language_model.layers.0", "deepstack-layer"),
        (align_table_at_edges, "model.visual.blocks.0", "position-table"),
    ],
)
def test_a_fault_is_named_in_another_ports_trace(parity, tmp_path, fault, stage, cause):
    architecture = sweep.ARCHITECTURES["qwen3_vl"]
    sweep.save_checkpoint(architecture, tmp_path / "model", seed=3)
    port = sweep.load_port(architecture, tmp_path / "model", "f32")
    fault(port.model)
    sweep.record(port, architecture.inputs(3), tmp_path / "trace", steps=0)
    found = breach(parity("run", "--model", "model", "--trace", "trace"), stage)["cause"]
    assert (found["name"], found["confirmed"]) == (cause, True)
