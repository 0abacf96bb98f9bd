from conegauss.cli import main

main(prog_name="conegauss")
