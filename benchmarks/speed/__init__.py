"""Time fewsync against a plain PyTorch loop, pfl, FedJAX and BlazeFL.

Run `python -m benchmarks.speed --help` from the repository's root.

`workloads` says what is trained and `contenders` by whom. `measure` starts one of the `runners`
in a fresh process; `results`, `table` and `chart` keep and show what it measured.
"""
