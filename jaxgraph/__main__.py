from jaxgraph.cli import main

main()
