"""The stages of the GPU backends' planner, from a table to a plan. pipeline.py launches them.

| Stage        | Work                                                           | Runs for       |
|--------------|----------------------------------------------------------------|----------------|
| `requests`   | checks each request's bounds and numbers its tiles             | every batch    |
| `row_masks`  | says what each token sees                                      | a rule         |
| `bits`       | packs each token's row of the mask                             | a mask or tree |
| `entries`    | checks the table entries of the keys that are seen             | a paged table  |
| `groups`     | finds the requests that share a prefix                         | a paged table  |
| `distant`    | says which keys are taken in 8 bits                            | mixed precision|
| `tiles`      | drafts a record for each row tile, and sorts them              | every batch    |
| `queue`      | writes the records longest first, split where `splits` says so | every batch    |
| `row_merges` | lists the partial results of each row that shares a prefix     | any group      |
"""
