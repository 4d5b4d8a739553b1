from laa3d_baselines.cli import main

if __name__ == "__main__":  # loader workers that are spawned import this module again
    main()
