"""Youtu-VL, which transformers lacks, assembled from parts that it has."""
