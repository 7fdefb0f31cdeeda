from ndwire.cli import main

main()
