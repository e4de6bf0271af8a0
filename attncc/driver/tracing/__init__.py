"""`kernel[grid](...)` under `torch.compile`.

Left alone, Dynamo takes an attncc kernel for a plain Triton one, and has stock Triton compile it. So `hook` loads
`dynamo`, which takes such a launch apart: its tensors and symbolic numbers go into the graph, and all else into a
`TracedLaunch` in the table of `launches`. When the graph runs, a custom op of `ops` puts them together again.
"""
