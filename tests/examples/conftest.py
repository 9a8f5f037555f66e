import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The example's files import each other by their bare names, as they do when train.py is run.
sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "claims_grpo"))
