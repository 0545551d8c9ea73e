from sigmatune.cli import main

main()
