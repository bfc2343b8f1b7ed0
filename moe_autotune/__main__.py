from moe_autotune.cli import main

main()
