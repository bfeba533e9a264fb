from volery_services.cli.main import main

main()
