"""A prepared plan as one operator in a graph of `torch.compile`. Importing these modules loads the compiler."""
