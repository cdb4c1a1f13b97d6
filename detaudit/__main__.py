from detaudit.cli.main import main

main()
