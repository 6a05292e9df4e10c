from whale.cli import main

main()
