"""The Python builder. Nested blocks become a graph, which passes through the same validator as a file.

Every function returns an immutable block, and raises `InvalidBlock` for an invalid argument. `**labels` are the `id`,
`name`, `description` and `metadata` of the block's node.
"""
