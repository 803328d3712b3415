from skillcell.cli import main

main(prog_name="skillcell")
