"""The code that runs on the GPU. `a` is always the launch's `Args`, and `B` the `Build`.

| Module    | Job                                                             |
|-----------|-----------------------------------------------------------------|
| `attend`  | the kernel: one item's walk over its key tiles                  |
| `args`    | what a launch is given                                          |
| `rows`    | an item and its packed rows; loads q and stores the result      |
| `keys`    | finds a tile's keys through the table, and loads K and V        |
| `row_mask`   | which keys each row sees                                        |
| `scores`  | from Q K^T to scores: scales, cap and ALiBi                     |
| `softmax` | the running softmax and P V                                     |
| `merge`   | the second kernel, which joins the parts of split row tiles     |
"""
