from aatmatch_fast.cli import main

main()
