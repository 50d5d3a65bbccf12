from celeriac_cli.main import main

main()
