"""Trains, evaluates and applies graph networks on molecules. See `python main.py --help`."""

from ogbg_molpcba.cli import main

if __name__ == '__main__':
    main()
