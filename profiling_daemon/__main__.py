from profiling_daemon.cli import main

main()
