"""From a table to a plan: its format, the stages that write it on a GPU, and the host's version."""
