from lodserve_server.cli import main

main(prog_name="lodserve")
