"""References that other libraries build on transformers, each as that library saves it; and sound."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from transformers import AutoFeatureExtractor, WhisperForConditionalGeneration

import parity as package
from helpers import assert_passes, assert_refused, breach, edit_json, skip_unless_served, stages
from tracing import IDS, load, record_calls, record_generation, tensors_of

MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"


def with_adapter(base, dtype=torch.float32):
    import peft

    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(load(base, dtype), settings).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.05)
    return model


def with_scale(model, scale):
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.scaling["default"] = scale
    return model


def test_an_adapters_folder_is_a_reference_and_a_wrong_scale_is_named(judge_trace, parity, tiny, tmp_path):
    model, adapter = with_adapter(tiny("llama")), tmp_path / "adapter"
    model.save_pretrained(adapter)
    result = judge_trace(adapter, record_generation(model, {"input_ids": IDS})[0])
    assert_passes(result)
    assert "adapter/adapter_model.safetensors" in json.dumps(result.report)

    cause = breach(judge_trace(adapter, record_calls(with_scale(model, 4.0), [{"input_ids": IDS}])), "model.layers.0")
    assert (cause["cause"]["name"], cause["cause"]["confirmed"]) == ("adapter-scale", True)
    assert "4 (alpha / sqrt(rank))" in cause["cause"]["detail"]

    plain = record_calls(load(tiny("llama")), [{"input_ids": IDS}])
    assert breach(judge_trace(adapter, plain))["cause"]["name"] == "adapter-missing"
    assert_refused(parity("run", "--model", adapter), "PEFT adapter")
    edit_json(adapter / "adapter_config.json", lambda config: config.update(target_modules=["q_proj"]))
    assert_refused(judge_trace(adapter, plain), "v_proj", "target_modules")
    edit_json(adapter / "adapter_config.json", lambda config: config.update(base_model_name_or_path="./gone/base"))
    assert_refused(judge_trace(adapter, plain), "base_model_name_or_path")


def test_check_takes_a_peft_model(tiny):
    reference = with_adapter(tiny("llama"))
    package.check(record_calls(with_adapter(tiny("llama")).merge_and_unload(), [{"input_ids": IDS}]), reference)
    with pytest.raises(AssertionError, match="scale 1; the reference has 2"):
        package.check(record_calls(with_scale(with_adapter(tiny("llama")), 1.0), [{"input_ids": IDS}]), reference)


def encoded(model):
    recorder = package.Recorder()
    with recorder.attach(model):
        model.encode(["A short one.", "And one that is a good deal longer than the first."])
    return recorder


def test_a_sentence_model_passes_and_wrong_pooling_is_named(judge_trace, tmp_path):
    from sentence_transformers import SentenceTransformer

    skip_unless_served(MINILM)
    model = SentenceTransformer(MINILM, device="cpu")
    trace = tensors_of(encoded(model), tmp_path)
    result = judge_trace(MINILM, trace, "--require-coverage")
    assert_passes(result)
    assert "output.sentence_embedding" in stages(result)

    del trace["output.sentence_embedding"]
    assert "sentence.pooling" in judge_trace(MINILM, trace).report["uncovered"]

    for pooled, words in ((lambda rows: rows[:, 0], "the first token"), (lambda rows: rows.mean(1), "the padding")):
        wrong = torch.nn.functional.normalize(pooled(trace["output.last_hidden_state"]))
        first = breach(judge_trace(MINILM, trace | {"output.sentence_embedding": wrong}), "output.sentence_embedding")
        assert first["cause"]["confirmed"]
        assert words in first["cause"]["detail"]


def test_a_dense_module_is_judged(judge_trace, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    skip_unless_served(MINILM)
    model, folder = SentenceTransformer(MINILM, device="cpu"), tmp_path / "dense"
    model.insert(2, Dense(384, 32))
    model.save_pretrained(str(folder))
    assert_passes(judge_trace(folder, encoded(model)))
    model[2].activation_function = torch.nn.Identity()
    assert "activation_function" in breach(judge_trace(folder, encoded(model)))["cause"]["detail"]
    shutil.rmtree(folder / "1_Pooling")
    assert_refused(judge_trace(folder, encoded(model)), "1_Pooling")


def log_mel(samples, filters, pads_sound=True):
    """Whisper's features, by numpy's transform."""
    samples = np.pad(samples, (0, 480_000 - len(samples) if pads_sound else 0))
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, 200, "reflect"), 400)[::160][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1].astype(np.float32))) ** 2
    levels = np.log10(np.maximum(power @ filters.astype(np.float32), 1e-10)).T
    features = np.maximum(levels, levels.max() - 8) / 4 + 1
    return torch.tensor(np.pad(features, ((0, 0), (0, 3000 - features.shape[1]))), dtype=torch.float32)[None]


def test_a_speech_models_features_are_checked(judge_trace, tmp_path):
    skip_unless_served(WHISPER)
    seconds = np.arange(24_000) / 16_000
    noise = np.random.default_rng(0).normal(0, 200, len(seconds))
    samples = (8000 * np.sin(2000 * seconds * (1 + seconds)) + noise).astype(np.int16)
    for name, rate in (("sound.wav", 16_000), ("sound.flac", 16_000), ("fast.wav", 44_100)):
        soundfile.write(tmp_path / name, samples, rate)
    port, filters = (
        WhisperForConditionalGeneration.from_pretrained(WHISPER),
        AutoFeatureExtractor.from_pretrained(WHISPER).mel_filters,
    )

    def trace(**options):
        features = log_mel(samples.astype(np.float32) / 32768, filters, **options)
        return record_calls(port, [{"input_features": features, "decoder_input_ids": torch.tensor([[50258, 50259]])}])

    honest = trace()
    result = judge_trace(WHISPER, honest, "--audio", "sound.flac", "--no-below-floor")
    assert_passes(result)
    assert "input.input_features" in stages(result)
    first = breach(judge_trace(WHISPER, trace(pads_sound=False), "--audio", "sound.wav"), "input.input_features")
    assert (first["cause"]["name"], first["cause"]["confirmed"]) == ("sound-padding", True)
    assert_refused(judge_trace(WHISPER, honest, "--audio", "fast.wav"), "44100", "16000")
    (tmp_path / "text.wav").write_text("no sound")
    assert_refused(judge_trace(WHISPER, honest, "--audio", "text.wav"), "WAV or FLAC")
