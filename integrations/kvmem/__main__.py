from kvmem_core.cli import main

main(prog_name="kvmem")
