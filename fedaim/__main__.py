from fedaim.cli.main import main

main()
