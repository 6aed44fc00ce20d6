"""The small-M matmul over dense and quantized weights, with its prologue and epilogue."""
