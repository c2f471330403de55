"""One module a command: its docstring is its help, `configure` adds its flags and `run` gives its exit code."""
