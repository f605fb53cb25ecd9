"""The planner of the GPU backends: from a table to the plan of `plan_format`, all on the device.

| Stage      | Work                                                           | Runs for        |
|------------|----------------------------------------------------------------|-----------------|
| `requests` | checks each request's bounds and numbers its tiles             | every batch     |
| `row_masks`   | says what each token sees                                      | a rule          |
| `bits`     | packs each token's row of the mask                             | a mask or tree  |
| `entries`  | checks the table entries of the keys that are seen             | a paged table   |
| `tiles`    | drafts a record for each row tile                              | every batch     |
| `queue`    | writes the records longest first, cut where `balance` says so  | every batch     |
"""
