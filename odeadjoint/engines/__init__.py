"""Ways to run loop bodies: as written, or traced, fused and replayed as CUDA graphs."""
