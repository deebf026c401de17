"""Small seeded models as ports, and ways to record and change their traces."""

import json
import tomllib

import torch
import transformers
from safetensors.torch import load_file, save_file

import parity as package

IDS = torch.arange(40, 64)[None] * 7 % 200 + 3
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 256,
}
DECODER = SIZES | {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SLIDING = DECODER | {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
LONG_ROPE = DYNAMIC_ROPE | {"rope_type": "longrope", "original_max_position_embeddings": 25}
LONG_ROPE |= {"short_factor": [1 + at / 16 for at in range(8)], "long_factor": [1.0 + at for at in range(8)]}
TINY = {
    "llama": ("LlamaForCausalLM", DECODER),
    "wide_vocabulary": ("LlamaForCausalLM", DECODER | {"vocab_size": 100_000}),
    "dynamic_rope": ("LlamaForCausalLM", DECODER | {"max_position_embeddings": 8, "rope_parameters": DYNAMIC_ROPE}),
    "long_rope": ("LlamaForCausalLM", DECODER | {"max_position_embeddings": 64, "rope_parameters": LONG_ROPE}),
    "mixture": ("MixtralForCausalLM", DECODER | {"num_local_experts": 6, "num_experts_per_tok": 2}),
    "granite": ("GraniteForCausalLM", DECODER | {"logits_scaling": 8.0}),
    "gemma2": ("Gemma2ForCausalLM", SLIDING | {"attn_logit_softcapping": None, "final_logit_softcapping": 3.0}),
    "bert": ("BertForMaskedLM", SIZES),
    "roberta": ("RobertaModel", SIZES),
    "mamba": ("MambaForCausalLM", {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 256}),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 96,
            "num_layers": 2,
            "num_heads": 4,
            "vocab_size": 256,
            "decoder_start_token_id": 0,
        },
    ),
    "clip": ("CLIPModel", {"text_config": SIZES, "vision_config": SIZES | {"image_size": 16, "patch_size": 4}}),
}


def save_tiny(name, folder):
    torch.manual_seed(0)
    kind = getattr(transformers, TINY[name][0])
    model = kind(kind.config_class(**TINY[name][1]))
    for path, weight in model.named_parameters():
        if weight.ndim == 2 and "A_log" not in path:
            weight.data.normal_(0, weight.shape[1] ** -0.5)
    model.save_pretrained(folder)
    return folder


def load(folder, dtype=torch.float32, **options):
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=dtype, **options)


def picture_inputs(folder, *pictures, text="Hi"):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return dict(processor(text=[prompt], images=[[str(picture) for picture in pictures]], return_tensors="pt"))


def tensors_of(recorder, scratch):
    return {name: tensor.clone() for name, tensor in load_file(recorder.save(scratch / "recorded")).items()}


def record_calls(model, calls, modules=None, states=False):
    """Later calls share the cache."""
    recorder, cache = package.Recorder(), {}
    with torch.no_grad(), recorder.attach(model, modules):
        for inputs in calls:
            output = model(**inputs, **cache)
            cache = {"cache": output.cache} if "cache" in output else {}
            for at, layer in enumerate(output.cache.layers if states else ()):
                recorder.record(f"kv.{at}.key", layer.keys)
                recorder.record(f"kv.{at}.value", layer.values)
    return recorder


def record_generation(model, inputs, **options):
    recorder = package.Recorder()
    with recorder.attach(model):
        output = model.generate(**inputs, **{"max_new_tokens": 3, "do_sample": False} | options)
    return recorder, output


def write_trace(tensors, path):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    return path


def proposed_map(result):
    """The map that ends what parity printed."""
    text = result.stderr[result.stderr.rindex(":\n\n") + 3 :]
    return text, tomllib.loads(text)


def prompt_and_steps(steps=1):
    return [{"input_ids": IDS}, *({"input_ids": torch.tensor([[17 + step % 200]])} for step in range(steps))]
