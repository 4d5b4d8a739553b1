from laa3d_devkit.cli import main

main()
