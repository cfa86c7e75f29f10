"""The modules of torch that take about a second to import. The second one is private."""

LARGE_TORCH_MODULES = "torch", "torch._dynamo"  # the first optimizer imports the latter
