"""The programs that are timed, each started as `python -m MODULE JOB_FOLDER`.

A peer's runner lives in the peer's environment, so only `with_fewsync` may import fewsync.
"""
