import os

import pytest

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

pytest.importorskip("accelerate")
pytest.importorskip("transformers")
