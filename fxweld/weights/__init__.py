"""Prepacks, quantizes, loads and saves a model's weights, outside any graph."""
