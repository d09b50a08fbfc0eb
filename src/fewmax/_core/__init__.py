"""The mathematics of an output layer, on plain tensors. Nothing here knows a head or a sampler."""
