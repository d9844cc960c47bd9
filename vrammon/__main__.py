from vrammon.cli import main

main()
