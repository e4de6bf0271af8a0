import sys

from attncc.cli.main import main

sys.exit(main())
