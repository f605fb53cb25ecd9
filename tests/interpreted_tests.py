INTERPRETED = set()
NEVER_INTERPRETED = {"test_serving.py", "test_compile.py", "test_cli.py"}
