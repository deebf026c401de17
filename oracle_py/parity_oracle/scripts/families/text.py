from .base import Family


class TextOnly(Family):
    model_class = "AutoModelForCausalLM"
    processor_class = "AutoTokenizer"
    text_layers = "model.layers"
