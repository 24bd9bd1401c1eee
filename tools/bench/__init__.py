"""The benchmarks behind docs/performance.md. Run `python -m tools.bench --help` from the repository's root.

Each subcommand is a module with a docstring (its method, which `--help` prints), a list `FLAGS`, and a function
`run(args, work)`, where `work` is a temporary folder. To add one, list it in `__main__.py`.
"""
