from kvquant.cli.app import main

main()
