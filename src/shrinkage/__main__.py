from shrinkage._app.cli import main

main()
