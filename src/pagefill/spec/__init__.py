"""What a call is: its batch, cache, options and limits. Nothing here launches a kernel."""
