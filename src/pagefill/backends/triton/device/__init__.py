"""The code that runs on the GPU. `a` is always the `Args` of backends/gpu.py, and `B` the `Build`.

| Module     | Job                                                         |
|------------|-------------------------------------------------------------|
| `attend`   | the kernel: the main loop over one work item's key tiles    |
| `rows`     | an item and its packed rows; loads q and stores the result  |
| `keys`     | finds a tile's keys through the table, and loads K and V    |
| `row_mask` | which keys each row sees                                    |
| `scores`   | S = Q K^T, and the options that change it                   |
| `softmax`  | the online softmax, and O += P V                            |
| `merge`    | the second kernel: the reduction of split-KV                |
"""
