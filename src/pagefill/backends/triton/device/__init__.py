"""The code that runs on the GPU. `a` is always the launch's `Args`, and `B` the `Build`.

| Module     | Job                                                         |
|------------|-------------------------------------------------------------|
| `attend`   | the kernel: the main loop over one work item's key tiles    |
| `args`     | what a launch is given                                      |
| `rows`     | an item and its packed rows; loads q and stores the result  |
| `keys`     | finds a tile's keys through the table, and loads K and V    |
| `row_mask` | which keys each row sees                                    |
| `scores`   | S = Q K^T, with scales, cap and ALiBi                       |
| `softmax`  | the online softmax, and O += P V                            |
| `merge`    | the second kernel: the reduction of split-KV                |
"""
