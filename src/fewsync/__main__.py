from fewsync.cli import main

main()
