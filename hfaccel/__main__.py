import sys

from hfaccel.cli import main

sys.exit(main())
