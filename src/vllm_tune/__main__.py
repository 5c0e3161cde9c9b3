import sys

from vllm_tune.cli.main import main

sys.exit(main())
