from capflow.cli.main import main

main()
