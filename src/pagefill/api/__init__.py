"""The public calls: check the arguments, choose how to run, and run."""
