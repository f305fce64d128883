from nasmith.cli import main

main()
