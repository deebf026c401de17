"""Any port's dump against any model that transformers loads. No family code is involved."""
